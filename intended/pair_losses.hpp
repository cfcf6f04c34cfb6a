// The slope of each preference loss, for one pair.
#pragma once

#include <string_view>

#include "token_xray/preference.hpp"

namespace xray::detail {

/// One number for the chosen completion and one for the rejected one.
struct PerSide {
  double chosen = 0;
  double rejected = 0;
};

struct PairSums {
  PerSide log_ratio;  ///< a and b
  PerSide log_prob;   ///< the policy's own sums
  PerSide length;     ///< nc and nr, at least 1
  /// For the aot types, the margin that each side meets once the micro-batch is sorted.
  PerSide sorted_margin;
};

/// -dL/d(summed log-probability) of each side, leaving out any token-mean term of the loss.
using PairLoss = PerSide (*)(const intended::Preference&, const PairSums&);

PairLoss pair_loss(std::string_view loss_type);

bool has_loss(const intended::Preference& objective, std::string_view loss_type);
bool needs_reference(const intended::Preference& objective);

/// Refuses settings that do not define a loss.
void require_objective(const intended::Preference& objective);

}  // namespace xray::detail
