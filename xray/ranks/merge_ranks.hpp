// One report from the readings of all ranks.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "xray/report/reading.hpp"
#include "xray/tracing/tracer.hpp"

namespace xray::detail {

/// Whether a rank's optimizer made a step, and whether it talked to other ranks in it.
enum class Stepped { no, alone, with_collectives };

/// What one rank sends: its reading after the reduction, and what it fed the model. `passes` holds
/// the flat ids of each forward pass. `wrapper` names what reduced the gradients, if that is known.
std::string rank_part(const Reading& reading, const Batch& batch,
                      const std::vector<std::vector<int64_t>>& passes = {},
                      const std::string& wrapper = "", Stepped stepped = Stepped::no);

/// The weights that all ranks agree on, with the observed split. Ranks that disagree are a finding,
/// and the report then holds the weights of the first that has any.
/// Throws std::invalid_argument if the ranks measured different batches.
Report merge_ranks(std::string_view operation, const std::vector<std::string>& parts);

/// Equal for layouts that give the same batch, on every platform.
std::string layout_digest(const Layout& layout);

}  // namespace xray::detail
