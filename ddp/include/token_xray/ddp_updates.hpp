#pragma once

#include "token_xray/ddp.hpp"
#include "token_xray/updates.hpp"

namespace xray {

/// measure_update on every rank, with the ranks and errors of measure_ddp. Replicas whose weights
/// change differently fail every check.
Update measure_ddp_update(const RankStep& step, const Lengths& lengths = default_lengths(),
                          const Ranks& ranks = {}, const LoopOptions& updating = {},
                          const Options& options = {},
                          std::source_location place = std::source_location::current());

/// measure_epoch in the same way.
Epoch measure_ddp_epoch(const RankStep& loop, const Lengths& lengths = default_epoch_lengths(),
                        const Ranks& ranks = {}, const LoopOptions& updating = {},
                        const Options& options = {},
                        std::source_location place = std::source_location::current());

}  // namespace xray
