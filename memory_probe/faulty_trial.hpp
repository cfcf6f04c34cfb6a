#pragma once

#include "probe_model/trial.hpp"
#include "xray/oom/oom_faults.hpp"

namespace xray::detail {

/// Refuses options that a sweep cannot honour.
void require_sweep(std::string_view operation, const Options& options, const OomOptions& sweep);

/// Runs the step on the trial, failing the allocations that the injector picks.
void run_with_faults(Trial& trial, const Step& step, Injector& injector);

}  // namespace xray::detail
