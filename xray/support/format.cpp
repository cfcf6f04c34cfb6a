#include "xray/support/format.hpp"

#include <array>
#include <cmath>
#include <iomanip>

#include "xray/support/require.hpp"

namespace xray::detail {

std::string rounded(double value, int digits) { return text(std::setprecision(digits), value); }

std::string fixed(double value, int decimals) {
  const bool zero = std::abs(value) < 0.5 * std::pow(10.0, -decimals);
  return text(std::fixed, std::setprecision(decimals), zero ? 0.0 : value);
}

std::string counted(long long count, std::string_view noun, std::string_view plural) {
  if (count == 1) return text("1 ", noun);
  return plural.empty() ? text(count, " ", noun, "s") : text(count, " ", plural);
}

std::string listed(const std::vector<int>& values) {
  constexpr size_t kShown = 8;
  std::string list;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i == kShown) return text(list, " and ", values.size() - i, " more");
    list += text(i == 0 ? "" : i + 1 == values.size() ? " and " : ", ", values[i]);
  }
  return list;
}

std::string byte_text(double bytes) {
  constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < kUnits.size(); ++unit) bytes /= 1024;
  return text(std::fixed, std::setprecision(unit == 0 ? 0 : 2), bytes, " ", kUnits[unit]);
}

}  // namespace xray::detail
