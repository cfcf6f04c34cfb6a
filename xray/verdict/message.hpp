// The text of a verdict: the finding, then the evidence, then the remedy.
#pragma once

#include <string>

#include "xray/report/reading.hpp"

namespace xray::detail {

/// "weights run from 0.86/N to 1.33/N"
std::string weight_range(const Reading& reading, int decimals);

/// The row times `total`: "1.00" or "0.86 to 1.33".
std::string range_of(const std::vector<double>& row, double total, int decimals);

/// One line per sequence; of a long batch, those furthest from the intended weights.
std::string weight_table(const Reading& reading, const Weights& intended);

/// "Cause: …" and "  Fix: …" for each cause.
std::string cause_lines(const std::vector<Cause>& causes);

std::string verdict_message(const Reading& reading, const Objective& intended,
                            const Verdict& verdict);

}  // namespace xray::detail
