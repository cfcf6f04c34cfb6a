// What goes wrong between the backward pass and the weights.
#pragma once

#include <optional>
#include <vector>

#include "xray/updates/update_record.hpp"

namespace xray::detail::update_cause {

// Reasons for no reading.
Cause no_update();
Cause unknown_rate();
Cause zero_rate();
Cause not_sgd();
Cause momentum();
Cause changed_without_gradient();
Cause copy_too_coarse();
Cause underflow();
Cause not_reduced_yet();
Cause replaced_parameters();

// Faults.
Cause optimizer_in_backward(int updates);
Cause short_window(int microbatches, int window);
Cause clipped_inside_accumulation();
Cause one_microbatch_only(bool first, int microbatches);
Cause head_update();
Cause uneven_ranks();
Cause declared_rate(double factor);
Cause stale_gradient(const std::vector<int>& sequences);
Cause low_precision_accumulator(std::optional<Precision> type);

}  // namespace xray::detail::update_cause
