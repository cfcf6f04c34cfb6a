// In a half type, one run cannot always tell a small factor from rounding. A loss that is computed
// in bfloat16, for one, can round a wrong factor to just what the right one gives. Such a step is
// run once more on the same probe in float32, where the factor shows.
#pragma once

#include <vector>

#include "xray/report/reading.hpp"

namespace xray::detail {

/// Whether rounding could hide a small fault in any of these readings.
bool wants_float32_run(const std::vector<Reading>& half);

/// Gives each reading the weights of the float32 run, if it agrees with them as far as it can tell.
/// Otherwise the step does something else in the half type, and the reading stays as it is.
std::vector<Reading> refined(std::vector<Reading> half, const std::vector<Reading>& in_float32);

}  // namespace xray::detail
