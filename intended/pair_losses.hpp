// The slope of each preference loss, for one pair.
#pragma once

#include <string_view>

#include "token_xray/preference.hpp"

namespace xray::detail {

/// Something of the chosen and of the rejected completion.
struct Both {
  double chosen = 0;
  double rejected = 0;
};

struct PairView {
  Both log_ratio;  ///< a and b
  Both log_prob;   ///< the policy's own sums
  Both length;     ///< nc and nr, at least 1
  /// For the aot types, the margin that each side meets once the micro-batch is sorted.
  Both sorted_margin;
};

/// -dL/d(summed log-probability) of each side, leaving out any token-mean term of the loss.
using PairLoss = Both (*)(const intended::Preference&, const PairView&);

PairLoss pair_loss(std::string_view loss_type);

bool has_loss(const intended::Preference& objective, std::string_view loss_type);
bool needs_reference(const intended::Preference& objective);

/// Refuses settings that are no objective.
void require_objective(const intended::Preference& objective);

}  // namespace xray::detail
