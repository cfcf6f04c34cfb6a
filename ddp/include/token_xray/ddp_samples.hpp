// Preference and RL steps on data-parallel ranks.
#pragma once

#include "token_xray/ddp.hpp"
#include "token_xray/measure_samples.hpp"

namespace xray {

/// One rank's part of an update. It is given all rows and picks its own.
using RankSampleStep = std::function<void(Probe&, const Samples&, Rank&)>;
using RankSampleStepWithOptimizer =
    std::function<void(Probe&, const Samples&, Rank&, torch::optim::Optimizer&)>;

/// measure_samples on ranks, which start as in measure_ddp.
Measured measure_samples_ddp(const RankSampleStep& step, const SampleBatch& batch,
                             const Ranks& ranks = {}, const Options& options = {},
                             std::source_location place = std::source_location::current());
Measured measure_samples_ddp(const RankSampleStepWithOptimizer& step, const SampleBatch& batch,
                             const Ranks& ranks = {}, const Options& options = {},
                             std::source_location place = std::source_location::current());

}  // namespace xray
