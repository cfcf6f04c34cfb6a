// Faults that enter after the backward passes, found by comparing their sum with the update.
#pragma once

#include <optional>

#include "xray/updates/update_record.hpp"

namespace xray::detail {

/// Why the update is not the sum of its backward passes, if a known fault fits.
std::optional<Cause> diagnose_update(const UpdateRecord& record, double tolerance);

}  // namespace xray::detail
