// Builds messages, and refuses bad input with one.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace xray::detail {

/// The parts, streamed one after another.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

/// Throws std::invalid_argument with the joined parts unless the rule holds.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) throw std::invalid_argument(text(parts...));
}

}  // namespace xray::detail
