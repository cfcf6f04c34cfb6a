// One update or epoch from those that all ranks read.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "token_xray/updates.hpp"
#include "xray/tracing/tracer.hpp"

namespace xray::detail {

/// What one rank sends. The update is one of all sequences.
std::string update_part(const Update& update, const Batch& batch);

/// As merge_ranks, for the gradient and for the change in the weights.
Update merge_updates(std::string_view operation, const std::vector<std::string>& parts);

/// The same for an epoch whose updates still have a row for every sequence.
std::string epoch_part(const Epoch& epoch, const Batch& batch);
Epoch merge_epochs(std::string_view operation, const std::vector<std::string>& parts);

}  // namespace xray::detail
