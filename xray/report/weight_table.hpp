// Measured weights as text.
#pragma once

#include <string>

#include "xray/report/reading.hpp"

namespace xray::detail {

/// How many decimals show the largest deviation. Two, if that deviation is only rounding.
int decimals_for(const Reading& reading, const Weights& intended);

/// "weights run from 0.86/N to 1.33/N"
std::string weight_range(const Reading& reading, int decimals);

/// The row times `total`: "1.00" or "0.86 to 1.33".
std::string range_of(const std::vector<double>& row, double total, int decimals);

/// One line per sequence; of a long batch, those furthest from the intended weights.
std::string weight_table(const Reading& reading, const Weights& intended);

}  // namespace xray::detail
