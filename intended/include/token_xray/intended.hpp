// Closed forms of the supervised objectives.
//
//   w    a token's raw weight, -dL/dlog p(target), after micro-batches are added and ranks averaged
//   n_i  targets in sequence i;  N  their sum;  B  sequences;  W  ranks;  M  micro-batches in all
//
// Each form takes target counts, so a masked prompt is a smaller count, and returns one row per
// sequence with one weight per target. Bad input throws std::invalid_argument.
#pragma once

#include <vector>

namespace xray {

/// One row per sequence, one number per target.
using Weights = std::vector<std::vector<double>>;

/// Who trained what: split[rank][micro-batch] lists sequence indices. An index may repeat.
using Split = std::vector<std::vector<std::vector<int>>>;

namespace intended {

/// Targets per sequence, from whole-sequence lengths. The first token is never a target, and
/// neither are the first prompts[i] tokens.
std::vector<int> target_counts(const std::vector<int>& lengths,
                               const std::vector<int>& prompts = {});

/// One rank that takes the sequences in order, `size` at a time.
Split microbatches(int sequences, int size);

/// w = 1 / N.
Weights token_mean(const std::vector<int>& targets);

/// w = 1 / (B · n_i). Without `count_empty`, B leaves out the sequences that have no target.
Weights sequence_mean(const std::vector<int>& targets, bool count_empty = true);

/// w = 1.
Weights token_sum(const std::vector<int>& targets);

/// w = 1 / denominator.
Weights fixed_denominator(const std::vector<int>& targets, double denominator);

/// Dynamic fine-tuning: w = p / N, where p is the target's probability, held constant.
Weights dft(const Weights& log_probabilities);

/// Token mean in each micro-batch, then the average of those: w = 1 / (M · N_m).
/// Equals the token mean only when every micro-batch holds the same number of targets.
Weights mean_of_microbatch_means(const std::vector<int>& targets, const Split& split);

/// A token mean that keeps each rank's first micro-batch and loses the rest: w = 1 / N or 0.
Weights first_microbatch_only(const std::vector<int>& targets, const Split& split);

/// Each sequence's last target is an EOS that is masked as padding: w = 0 there, and elsewhere one
/// over the number of targets that are left.
Weights labels_equal_to_pad_masked(const std::vector<int>& targets);

/// Token mean on each rank, then the average over ranks: w = 1 / (W · N_r).
/// Equals the token mean only when every rank holds the same number of targets.
Weights per_rank_mean(const std::vector<int>& targets, const Split& split);

/// A token mean in which sequence i is seen c_i times: w = c_i / Σ_j c_j · n_j.
Weights with_multiplicity(const std::vector<int>& targets, const std::vector<int>& copies);

}  // namespace intended
}  // namespace xray
