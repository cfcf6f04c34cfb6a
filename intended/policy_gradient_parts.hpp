// The steps of intended::policy_gradient that planting and diagnosis need on their own.
#pragma once

#include <vector>

#include "token_xray/policy_gradient.hpp"

namespace xray::detail {

/// Refuses settings that do not define a loss.
void require_objective(const intended::PolicyGradient& objective);

/// A of each row, generation batch by generation batch.
std::vector<double> row_advantages(const intended::PolicyGradient& objective,
                                   const intended::Rollouts& rollouts);

/// The logarithm of what stands for ρ at each token of a row.
std::vector<double> at_level(intended::Surrogate::Level level, std::vector<double> log_ratios);

/// The ratios at which g jumps or bends.
std::vector<double> clip_edges(const intended::Surrogate& surrogate);

}  // namespace xray::detail
