// The ways in which a policy gradient commonly differs from what was meant.
#pragma once

#include <optional>

#include "token_xray/policy_gradient.hpp"
#include "xray/samples/variant_search.hpp"

namespace xray::detail {

struct Change {
  Cause cause;
  std::function<void(intended::PolicyGradient&)> apply;
  /// Whether a passing check lists it as a blind spot when the batch cannot rule it out.
  bool major = true;
};

/// Changes of the advantage, the surrogate, the KL term and the truncation mask.
std::vector<Change> changes_of(const intended::PolicyGradient& objective,
                               const intended::Rollouts& rollouts);

/// Offers the objective with one part changed and, if none of those fits, with the normaliser and
/// one other part changed. Without a split, the update is all rows at once.
void offer_policy_gradient_variants(const intended::PolicyGradient& objective,
                                    const intended::Rollouts& rollouts,
                                    const std::optional<Split>& split, VariantSearch& search);

}  // namespace xray::detail
