// A batch of samples with its planted policies, on which a test can make up a reading.
#pragma once

#include "token_xray/presets.hpp"
#include "xray/readout/readout.hpp"
#include "xray/samples/sample_measurement.hpp"

namespace xray::detail {

struct Staged {
  explicit Staged(const SampleBatch& samples, Precision type = Precision::float64,
                  const TokenLoss& loss = {})
      : batch(make_batch(samples.sample_objective()->layout({}))),
        policy(make_probe_weights(batch, {type, type})),
        measurement(samples.sample_objective(), batch, policy, loss, type) {
    rollouts.log_probs = target_log_probabilities(batch, policy, loss);
    for (const Sample& row : measurement.samples()) {
      rollouts.old_log_probs.push_back(row.old_log_probs);
      rollouts.reference_log_probs.push_back(row.reference_log_probs);
      rollouts.rewards.push_back(row.reward);
      rollouts.truncated.push_back(row.truncated);
      rollouts.group_sizes.resize(row.group + 1);
      ++rollouts.group_sizes.back();
    }
  }

  intended::Pairs pairs() const { return {rollouts.log_probs, rollouts.reference_log_probs}; }

  Verdict verdict_on(const Weights& weights, const Split& split = {}) const {
    Reading reading = blank_reading(batch);
    reading.weights = weights;
    reading.split = split;
    const auto [report, intended] = measurement.judge(reading);
    return check_weights(report, intended);
  }

  Batch batch;
  ProbeWeights policy;
  SampleMeasurement measurement;
  intended::Rollouts rollouts;
};

}  // namespace xray::detail
