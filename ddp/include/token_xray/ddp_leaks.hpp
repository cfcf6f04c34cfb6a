#pragma once

#include "token_xray/ddp.hpp"
#include "token_xray/measure_leaks.hpp"

namespace xray {

/// measure_leaks on the probe of every rank, with the ranks and errors of measure_ddp. A leak on
/// any rank is a leak. There is no reading unless some rank trains on two sequences.
LeakReport measure_ddp_leaks(const RankStep& step, const Lengths& lengths = default_lengths(),
                             const Ranks& ranks = {}, const LeakOptions& options = {},
                             std::source_location place = std::source_location::current());

}  // namespace xray
