#pragma once

#include "xray/readout/loss_terms.hpp"

namespace xray::detail {

inline constexpr size_t kListedUnintended = 1000;

/// Finds where in the batch each of these pairs of ids comes from, and fills in the reading's
/// `unintended` and `unintended_totals`.
void locate_unintended(const GradientRows& gradient, const std::vector<UnintendedPair>& pairs,
                       Reading& reading);

}  // namespace xray::detail
