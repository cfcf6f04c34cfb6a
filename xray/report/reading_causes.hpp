// What spoils a reading, in the words that every front end uses.
#pragma once

#include "token_xray/verdict.hpp"

namespace xray::detail::reading_cause {

// Reasons for no reading.
Cause no_gradient();
Cause zero_gradient();
Cause not_finite();
Cause weights_changed();
Cause frozen_embedding();

// Findings.
Cause several_updates(int updates);
Cause gradient_never_applied();

}  // namespace xray::detail::reading_cause
