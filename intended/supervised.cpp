#include <algorithm>
#include <cmath>

#include "intended/rows.hpp"
#include "token_xray/intended.hpp"

namespace xray::intended {
namespace {

using detail::require_split;
using detail::total_targets;

template <class WeightOfRow>
Weights by_row(const std::vector<int>& targets, const WeightOfRow& weight_of_row) {
  Weights weights(targets.size());
  for (size_t i = 0; i < targets.size(); ++i) {
    if (targets[i] > 0) weights[i].assign(targets[i], weight_of_row(i));
  }
  return weights;
}

/// A group without targets contributes nothing, and still counts in the average.
Weights mean_of_group_means(const std::vector<int>& targets,
                            const std::vector<std::vector<int>>& groups) {
  std::vector<double> row(targets.size());
  for (const auto& group : groups) {
    double held = 0;
    for (const int i : group) held += targets[i];
    if (held == 0) continue;
    for (const int i : group) row[i] += 1 / (held * groups.size());
  }
  return by_row(targets, [&](size_t i) { return row[i]; });
}

}  // namespace

std::vector<int> target_counts(const std::vector<int>& lengths, const std::vector<int>& prompts) {
  require(prompts.empty() || prompts.size() == lengths.size(), "target_counts: there are ",
          lengths.size(), " lengths but ", prompts.size(), " prompts. Give one for each sequence.");
  std::vector<int> targets(lengths.size());
  for (size_t i = 0; i < lengths.size(); ++i) {
    require(lengths[i] >= 1, "target_counts: every length must be at least 1, but lengths[", i,
            "] is ", lengths[i], ". Lengths count tokens, not targets.");
    const int prompt = prompts.empty() ? 0 : prompts[i];
    require(prompt >= 0 && prompt <= lengths[i], "target_counts: prompts[", i, "] is ", prompt,
            ", but must be from 0 to the sequence's length, ", lengths[i], ".");
    targets[i] = lengths[i] - std::max(prompt, 1);
  }
  return targets;
}

Split microbatches(int sequences, int size) {
  require(sequences >= 1 && size >= 1, "microbatches: both numbers must be at least 1, but got ",
          sequences, " sequences in micro-batches of ", size, ".");
  Split split(1);
  for (int i = 0; i < sequences; ++i) {
    if (i % size == 0) split[0].emplace_back();
    split[0].back().push_back(i);
  }
  return split;
}

Weights token_mean(const std::vector<int>& targets) {
  return fixed_denominator(targets, total_targets("token_mean", targets));
}

Weights sequence_mean(const std::vector<int>& targets, bool count_empty) {
  total_targets("sequence_mean", targets);
  const double rows = targets.size() - (count_empty ? 0 : std::ranges::count(targets, 0));
  return by_row(targets, [&](size_t i) { return 1 / (rows * targets[i]); });
}

Weights token_sum(const std::vector<int>& targets) {
  total_targets("token_sum", targets);
  return fixed_denominator(targets, 1);
}

Weights fixed_denominator(const std::vector<int>& targets, double denominator) {
  total_targets("fixed_denominator", targets);
  require(denominator > 0 && std::isfinite(denominator),
          "fixed_denominator: the denominator must be positive and finite, but is ", denominator,
          ".");
  return by_row(targets, [&](size_t) { return 1 / denominator; });
}

Weights dft(const Weights& log_probabilities) {
  std::vector<int> targets;
  for (const auto& row : log_probabilities) targets.push_back(row.size());
  const double total = total_targets("dft", targets);
  Weights weights = log_probabilities;
  for (auto& row : weights) {
    for (double& value : row) {
      require(value <= 0, "dft: a log-probability cannot be ", value, ".");
      value = std::exp(value) / total;
    }
  }
  return weights;
}

Weights mean_of_microbatch_means(const std::vector<int>& targets, const Split& split) {
  total_targets("mean_of_microbatch_means", targets);
  require_split("mean_of_microbatch_means", split, targets.size());
  return mean_of_group_means(targets, detail::joined(split));
}

Weights first_microbatch_only(const std::vector<int>& targets, const Split& split) {
  const double total = total_targets("first_microbatch_only", targets);
  require_split("first_microbatch_only", split, targets.size());
  std::vector<double> row(targets.size());
  for (const auto& rank : split) {
    if (rank.empty()) continue;
    for (const int i : rank.front()) row[i] += 1 / total;
  }
  return by_row(targets, [&](size_t i) { return row[i]; });
}

Weights labels_equal_to_pad_masked(const std::vector<int>& targets) {
  const double left = total_targets("labels_equal_to_pad_masked", targets) -
                      std::ranges::count_if(targets, [](int n) { return n > 0; });
  require(left > 0,
          "labels_equal_to_pad_masked: every target is an EOS, so none is left. Give some sequence "
          "at least two targets.");
  Weights weights = fixed_denominator(targets, left);
  for (auto& row : weights) {
    if (!row.empty()) row.back() = 0;
  }
  return weights;
}

Weights per_rank_mean(const std::vector<int>& targets, const Split& split) {
  total_targets("per_rank_mean", targets);
  require_split("per_rank_mean", split, targets.size());
  return mean_of_group_means(targets, detail::rows_by_rank(split));
}

Weights with_multiplicity(const std::vector<int>& targets, const std::vector<int>& copies) {
  total_targets("with_multiplicity", targets);
  require(copies.size() == targets.size(), "with_multiplicity: there are ", targets.size(),
          " sequences but ", copies.size(), " counts of copies. Give one for each sequence.");
  double seen = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    require(copies[i] >= 0, "with_multiplicity: copies cannot be negative, but copies[", i, "] is ",
            copies[i], ".");
    seen += static_cast<double>(copies[i]) * targets[i];
  }
  require(seen > 0, "with_multiplicity: no sequence with a target is seen at all.");
  return by_row(targets, [&](size_t i) { return copies[i] / seen; });
}

}  // namespace xray::intended
