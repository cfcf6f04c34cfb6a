// Why a step did not survive running out of memory.
#pragma once

#include <string>
#include <vector>

#include "xray/oom/oom_faults.hpp"

namespace xray::detail::oom {

/// The causes behind weights that were right without a fault (`clean`) and are wrong after one.
std::vector<Cause> diagnose(const FaultLog& clean, const FaultLog& log, const Report& report,
                            const Weights& intended, const Verdict& verdict);

/// The step threw `error` although it could have gone on.
Cause not_recovered(const FaultLog& log, const std::string& error);
/// The step went on after its optimizer had failed, and did not call it again.
Cause update_skipped();
Cause endless_retry(const FaultLog& log, const FaultPlan& plan);
Cause ranks_out_of_step();
Cause rank_failed();
Cause keeps_state();

}  // namespace xray::detail::oom
