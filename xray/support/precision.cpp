#include "xray/support/precision.hpp"

#include <algorithm>

#include "xray/support/require.hpp"

namespace xray::detail {

Precision precision_named(std::string_view name) {
  const auto found = std::ranges::find(kPrecisions, name, &PrecisionFacts::name);
  require(found != kPrecisions.end(),
          "the type must be float64, float32, float16 or bfloat16, but is ", name, ".");
  return static_cast<Precision>(found - kPrecisions.begin());
}

}  // namespace xray::detail
