#pragma once

#include <array>
#include <iomanip>
#include <string>

#include "intended/require.hpp"

namespace xray::detail {

/// Such as "512 B" or "1.50 MiB".
inline std::string byte_text(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return text(std::fixed, std::setprecision(unit == 0 ? 0 : 2), bytes, " ", kUnits[unit]);
}

}  // namespace xray::detail
