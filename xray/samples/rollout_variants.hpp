#pragma once

#include <optional>

#include "token_xray/policy_gradient.hpp"
#include "xray/samples/variant_search.hpp"

namespace xray::detail {

/// Offers the objective with one part changed and, if none of those fits, with the normaliser and
/// one other part changed. Without a split, the update is all rows at once.
void vary_policy_gradient(const intended::PolicyGradient& objective,
                          const intended::Rollouts& rollouts, const std::optional<Split>& split,
                          VariantSearch& search);

}  // namespace xray::detail
