#include "xray/support/precision.hpp"

#include <algorithm>
#include <cmath>

#include "xray/support/require.hpp"

namespace xray::detail {

double round_to(Precision type, double value) {
  if (type == Precision::float64 || value == 0 || !std::isfinite(value)) return value;
  const int least_exponent = type == Precision::float16 ? -14 : -126;
  const double step =
      std::ldexp(2 * facts(type).roundoff, std::max(std::ilogb(value), least_exponent));
  return std::nearbyint(value / step) * step;
}

Precision precision_named(std::string_view name) {
  const auto found = std::ranges::find(kPrecisions, name, &PrecisionFacts::name);
  require(found != kPrecisions.end(),
          "the type must be float64, float32, float16 or bfloat16, but is ", name, ".");
  return static_cast<Precision>(found - kPrecisions.begin());
}

}  // namespace xray::detail
