// Steps that train on prompts and completions: preferences and reinforcement learning.
#pragma once

#include <functional>
#include <vector>

#include "token_xray/measure.hpp"
#include "token_xray/presets.hpp"
#include "token_xray/samples.hpp"

namespace xray {

/// What such a step is given. The two frozen probes give the log-probabilities that each row also
/// holds as numbers.
struct Samples {
  std::vector<Sample> rows;
  Probe& reference;
  Probe& old_policy;
};

using SampleStep = std::function<void(Probe&, const Samples&)>;
using SampleStepWithOptimizer =
    std::function<void(Probe&, const Samples&, torch::optim::Optimizer&)>;

/// As measure, on a batch from samples.hpp. Returns the report with the weights that the batch's
/// objective asks for, which follow from the planted log-probabilities.
Measured measure_samples(const SampleStep& step, const SampleBatch& batch,
                         const Options& options = {});
Measured measure_samples(const SampleStepWithOptimizer& step, const SampleBatch& batch,
                         const Options& options = {});

}  // namespace xray
