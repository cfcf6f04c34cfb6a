#pragma once

#include <vector>

#include "xray/report/reading.hpp"

namespace xray::detail {

/// The readings of all updates of a loop. If the loop trains some sequences more often than others,
/// the last one gets that as a finding.
std::vector<Reading> judge_coverage(std::vector<Reading> updates);

}  // namespace xray::detail
