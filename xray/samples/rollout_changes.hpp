// The ways in which one part of a policy gradient commonly differs from what was meant.
#pragma once

#include <functional>
#include <vector>

#include "token_xray/policy_gradient.hpp"
#include "token_xray/verdict.hpp"

namespace xray::detail {

struct Change {
  Cause cause;
  std::function<void(intended::PolicyGradient&)> apply;
  /// Whether a pass should name it if it cannot rule it out.
  bool major = true;
};

/// Changes of the advantage, the surrogate, the KL term and the truncation mask.
std::vector<Change> changes_of(const intended::PolicyGradient& objective,
                               const intended::Rollouts& rollouts);

}  // namespace xray::detail
