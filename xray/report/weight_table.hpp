// Measured weights as text.
#pragma once

#include <string>

#include "xray/report/reading.hpp"

namespace xray::detail {

/// How many decimals show the largest deviation. Two, if that deviation is only rounding.
int decimals_for(const Reading& reading, const Weights& intended);

/// "weights run from 0.86/N to 1.33/N"
std::string weight_range(const Reading& reading, int decimals);

/// For each sequence, the largest w · N that rounding alone can give a target without weight.
std::vector<double> rounding_on_zero(const Reading& reading);

/// Values of w · N as "1.00" or "0.86 to 1.33". A value that is too small for these decimals is
/// written like "0.0003" or "2.5e-07", and as zero only if it is no larger than `rounding`.
std::string range_of(const std::vector<double>& values, int decimals, double rounding = 0);

/// The same for the measured weights of the sequences from `begin` up to `end`.
std::string range_of(const Reading& reading, size_t begin, size_t end, int decimals);

/// One line per sequence; of a long batch, those furthest from the intended weights.
std::string weight_table(const Reading& reading, const Weights& intended);

}  // namespace xray::detail
