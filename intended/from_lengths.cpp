#include "intended/from_lengths.hpp"

#include <algorithm>

#include "intended/rows.hpp"
#include "token_xray/preference.hpp"

namespace xray::detail {
namespace {

using intended::require;

std::vector<double> zeros(std::string_view operation, int length) {
  require(length >= 0, operation, ": a completion cannot have ", length, " tokens.");
  return std::vector<double>(length);
}

}  // namespace

std::pair<Weights, Weights> dpo_sigmoid(const std::vector<int>& chosen_lens,
                                        const std::vector<int>& rejected_lens,
                                        const std::vector<double>& deltas, double beta) {
  const size_t count = deltas.size();
  require(chosen_lens.size() == count && rejected_lens.size() == count, "dpo_sigmoid: there are ",
          chosen_lens.size(), " chosen lengths, ", rejected_lens.size(), " rejected lengths and ",
          count, " deltas. Give one of each for every pair.");
  intended::Pairs pairs;
  for (size_t p = 0; p < count; ++p) {
    require_finite("dpo_sigmoid", "a delta", deltas[p]);
    pairs.log_probs.insert(pairs.log_probs.end(), {{deltas[p]}, {0}});
    pairs.reference_log_probs.insert(pairs.reference_log_probs.end(), 2, {0});
  }
  const Weights one_token = intended::preference({.beta = beta}, pairs);
  Weights chosen, rejected;
  for (size_t p = 0; p < count; ++p) {
    std::ranges::fill(chosen.emplace_back(zeros("dpo_sigmoid", chosen_lens[p])),
                      one_token[2 * p][0]);
    std::ranges::fill(rejected.emplace_back(zeros("dpo_sigmoid", rejected_lens[p])),
                      one_token[2 * p + 1][0]);
  }
  return {chosen, rejected};
}

std::pair<std::vector<double>, Weights> group_policy_gradient(
    const intended::PolicyGradient& objective, const std::vector<int>& lengths,
    const std::vector<double>& rewards, const std::optional<Weights>& ratios) {
  constexpr std::string_view kOperation = "group_policy_gradient";
  intended::Rollouts rollouts{.rewards = rewards};
  for (const int length : lengths) rollouts.old_log_probs.push_back(zeros(kOperation, length));
  rollouts.log_probs = ratios.value_or(rollouts.old_log_probs);
  if (ratios) {
    require_like(kOperation, "ratios", *ratios, rollouts.old_log_probs);
    for (auto& row : rollouts.log_probs) {
      for (double& value : row) {
        require_positive(kOperation, "a ratio", value);
        value = std::log(value);
      }
    }
  }
  Weights weights = intended::policy_gradient(objective, rollouts);
  return {intended::advantages(objective.advantage, rewards), std::move(weights)};
}

}  // namespace xray::detail
