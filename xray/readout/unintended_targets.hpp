#pragma once

#include "xray/readout/loss_terms.hpp"

namespace xray::detail {

inline constexpr size_t kListedStrays = 1000;

/// Finds where in the batch each stray pair of ids comes from, and fills in the reading's
/// `unintended` and `strays`.
void name_strays(const Batch& batch, const std::vector<Stray>& strays, Reading& reading);

}  // namespace xray::detail
