// The forms that token_xray.intended offers on bare completion lengths, as token-xray-ml 0.1.0 did.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "token_xray/policy_gradient.hpp"

namespace xray::detail {

/// The weights of the chosen and of the rejected completions. deltas[p] is a - b of pair p.
std::pair<Weights, Weights> dpo_sigmoid(const std::vector<int>& chosen_lens,
                                        const std::vector<int>& rejected_lens,
                                        const std::vector<double>& deltas, double beta);

/// The advantages and the weights of one group in one micro-batch. No ratios: on policy.
std::pair<std::vector<double>, Weights> group_policy_gradient(
    const intended::PolicyGradient& objective, const std::vector<int>& lengths,
    const std::vector<double>& rewards, const std::optional<Weights>& ratios);

}  // namespace xray::detail
