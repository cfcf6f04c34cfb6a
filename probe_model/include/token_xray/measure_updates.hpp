// Measurements that read the change in the probe's weights, and so see past the backward pass.
#pragma once

#include "token_xray/measure.hpp"
#include "token_xray/updates.hpp"

namespace xray {

/// Runs a step that makes one update of all its sequences with SGD. A step with a third argument is
/// handed a torch::optim::SGD. It may as well bring its own optimizer, update a copy of the
/// weights, or step from backward hooks; then `updating.lr` must be its rate. Bad input throws
/// std::invalid_argument; an exception from the step passes through unchanged.
Update measure_update(const Step& step, const Lengths& lengths = default_lengths(),
                      const LoopOptions& updating = {}, const Options& options = {});

/// The same for a loop that makes any number of updates. The probe's weights are put back before
/// each forward pass, so each update is read on its own.
Epoch measure_epoch(const Step& loop, const Lengths& lengths = default_epoch_lengths(),
                    const LoopOptions& updating = {}, const Options& options = {});

}  // namespace xray
