// Checks of the closed forms' input. This folder depends on no other, so it has its own `require`.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "token_xray/intended.hpp"

namespace xray::intended {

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

}  // namespace xray::intended

namespace xray::detail {

/// Refuses a split that has no micro-batch or names a missing sequence.
void require_split(std::string_view operation, const Split& split, size_t sequences);

}  // namespace xray::detail
