// Batches of prompts and completions, each with the objective that a step should give it.
//
// A length counts a completion's tokens, and each of them is a target. A completion ends with EOS
// unless it is truncated, as one of a single token always is. Bad input throws
// std::invalid_argument.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "token_xray/policy_gradient.hpp"
#include "token_xray/preference.hpp"
#include "token_xray/verdict.hpp"

namespace xray {

namespace detail {
class SampleObjective;
}

/// One row of a batch, as the step is given it.
struct Sample {
  std::vector<int64_t> prompt;
  std::vector<int64_t> completion;
  /// Rows with the same number share their prompt, and are consecutive.
  int group = 0;
  /// For preferences, 1 if the row is chosen or desirable, and else 0.
  double reward = 0;
  bool truncated = false;
  /// One per completion token, at the measurement's temperature.
  std::vector<double> old_log_probs;
  std::vector<double> reference_log_probs;

  /// The prompt and then the completion.
  std::vector<int64_t> ids() const;
};

/// Rows that each have a prompt of their own.
struct Completions {
  std::vector<int> lengths{3, 2, 4, 11, 2, 3, 6, 2};
  /// Tokens in each prompt, or one number for all. Default: lengths that differ.
  std::vector<int> prompts{};
  /// For KTO. Default: two rows of every three.
  std::vector<bool> desirable{};
};

/// Rows 2p and 2p + 1 are the chosen and the rejected completion of prompt p.
struct PreferencePairs {
  std::vector<int> chosen{4, 9, 3, 5};
  std::vector<int> rejected{6, 3, 4, 11};
  std::vector<int> prompts{};
  /// The pairs that the update trains, by rank and micro-batch. Default: each pair once, in the
  /// micro-batches that the forward passes show.
  Split split{};
  /// Whether the loss is meant to be a mean of micro-batch means. The aot losses always are.
  bool per_microbatch = false;
};

struct RolloutGroups {
  /// One list for each prompt.
  std::vector<std::vector<int>> lengths{{3, 7, 2, 5}, {12, 4, 6, 2}};
  /// In the shape of `lengths`; NaN is a missing reward. Default: they differ within each group,
  /// and the groups differ in mean and deviation.
  std::vector<std::vector<double>> rewards{};
  std::vector<int> prompts{};
  /// The rows, counted through all groups, that end without EOS.
  std::vector<int> truncated{};
  /// Plants an old policy whose ratios fall on both sides of each clip edge. Otherwise they are 1.
  bool off_policy = false;
  /// Rows in each generation batch. 0: all rows.
  int generation_size = 0;
  /// The rows that the update trains, by rank and micro-batch. Default: each row once, in the
  /// micro-batches that the forward passes show.
  Split split{};
};

/// What the builders below return, and what measure_samples takes.
class SampleBatch {
 public:
  explicit SampleBatch(std::shared_ptr<const detail::SampleObjective> objective)
      : objective_(std::move(objective)) {}

  /// For the library's own use.
  const std::shared_ptr<const detail::SampleObjective>& sample_objective() const {
    return objective_;
  }

 private:
  std::shared_ptr<const detail::SampleObjective> objective_;
};

/// The objective of this batch is a token mean over the completions.
SampleBatch completions(const Completions& rows = {});
SampleBatch unpaired_preferences(const intended::Kto& objective, const Completions& rows = {});
SampleBatch preference_pairs(const intended::Preference& objective,
                             const PreferencePairs& pairs = {});
SampleBatch rollout_groups(const intended::PolicyGradient& objective,
                           const RolloutGroups& groups = {});

/// The two arguments of EXPECT_WEIGHTS and check_weights.
struct Measured {
  Report report;
  Objective intended;
};

}  // namespace xray
