// Loops that train the right targets and divide by the wrong number.
#include <torch/torch.h>

#include "scenarios/collate.hpp"
#include "scenarios/weights.hpp"

namespace xray::scenarios {
namespace {

torch::Tensor summed_loss(Probe& model, const Sequences& sequences, double smoothing = 0) {
  const Collated batch = pad(sequences);
  const torch::Tensor logits = model.forward(batch.ids, {.attention_mask = batch.mask});
  return token_losses(logits, batch.labels, smoothing).sum();
}

void mean_of_means(Probe& model, const Sequences& sequences) {
  const auto micro_batches = chunks(sequences, 2);
  for (const Sequences& micro : micro_batches) {
    const Collated batch = pad(micro);
    (model.loss(batch.ids, batch.labels) / std::ssize(micro_batches)).backward();
  }
}

void mean_of_sequence_means(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  const torch::Tensor losses = token_losses(model.forward(batch.ids), batch.labels);
  (losses.sum(1) / scored(batch.labels).sum(1)).mean().backward();
}

void counted_before_shift(Probe& model, const Sequences& sequences) {
  const torch::Tensor count = (pad(sequences).labels != kIgnore).sum();
  for (const Sequences& micro : chunks(sequences, 2))
    (summed_loss(model, micro) / count).backward();
}

void count_ignored(Probe& model, const Sequences& sequences) {
  for (const Sequences& micro : chunks(sequences, 2)) {
    (summed_loss(model, micro) / count_targets(micro)).backward();
  }
}

void local_smoothing(Probe& model, const Sequences& sequences) {
  for (const Sequences& micro : chunks(sequences, 2)) {
    (summed_loss(model, micro, 0.1) / count_targets(micro)).backward();
  }
}

void divided_twice(Probe& model, const Sequences& sequences) {
  for (const Sequences& micro : chunks(sequences, 2)) {
    (summed_loss(model, micro) / count_targets(sequences) / 4).backward();
  }
}

void mean_over_positions(Probe& model, const Sequences& sequences) {
  for (const Sequences& micro : chunks(sequences, 2)) {
    const Collated batch = pad(micro);
    (token_losses(model.forward(batch.ids), batch.labels).mean() / 4).backward();
  }
}

void hidden_z_loss(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  const torch::Tensor logits = model.forward(batch.ids);
  const torch::Tensor z = logits.slice(1, 0, -1).logsumexp(-1) * scored(batch.labels);
  ((token_losses(logits, batch.labels) + 1e-4 * z.square()).sum() / count_targets(sequences))
      .backward();
}

Weights by_pairs(const std::array<double, 4>& denominators) {
  Weights weights;
  for (size_t i = 0; i < kTargets.size(); ++i)
    weights.emplace_back(kTargets[i], 1 / denominators[i / 2]);
  return weights;
}

/// The second micro-batch has no target.
const std::vector<int> kWithEmpty{5, 9, 1, 1, 7, 4, 10, 6};

const Register registered(
    20,
    {wrong("mean-of-means", "Each micro-batch averages its own targets",
           against_token_mean(mean_of_means,
                              {"microbatch-mean", intended::mean_of_microbatch_means(
                                                      kTargets, intended::microbatches(8, 2))})),
     wrong("mean-of-sequence-means", "Each sequence averages its own targets",
           against_token_mean(mean_of_sequence_means,
                              {"sequence-mean", intended::sequence_mean(kTargets)})),
     wrong("counted-before-shift", "Labels are counted before the shift",
           against_token_mean(counted_before_shift,
                              {"count-before-shift",
                               intended::fixed_denominator(kTargets, 48 + 8)})),
     wrong("global-count-ignored", "The model drops the global count and nobody divides",
           against_token_mean(count_ignored, {"microbatch-sum", by_pairs({12, 13, 9, 14})})),
     wrong("local-smoothing", "The smoothed loss averages in each micro-batch",
           against_token_mean(local_smoothing, {"microbatch-sum", by_pairs({12, 13, 9, 14})},
                              {.label_smoothing = 0.1})),
     wrong("divided-twice", "A normalised loss is divided by the accumulation steps",
           against_token_mean(divided_twice, {"accumulation-factor",
                                              intended::fixed_denominator(kTargets, 4 * 48)})),
     wrong("empty-microbatch", "A micro-batch without targets has the mean 0/0",
           against_token_mean(mean_of_means,
                              {"microbatch-mean", intended::mean_of_microbatch_means(
                                                      intended::target_counts(kWithEmpty),
                                                      intended::microbatches(8, 2))},
                              {}, kWithEmpty)),
     wrong("mean-over-positions", "The mean runs over ignored positions too",
           against_token_mean(mean_over_positions, {"count-includes-padding",
                                                    by_pairs({4 * 16, 4 * 22, 4 * 12, 4 * 18})})),
     wrong("hidden-z-loss", "A z-loss of 1e-4 that nobody declared",
           against_token_mean(hidden_z_loss, {"z-loss", intended::token_mean(kTargets)}))});

}  // namespace
}  // namespace xray::scenarios
