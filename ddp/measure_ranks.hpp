#pragma once

#include <functional>
#include <source_location>
#include <string_view>

#include "probe_model/trial.hpp"
#include "token_xray/ranks.hpp"

namespace xray::detail {

/// Runs the user's code on a rank's trial, and returns what it read there.
using RankTrial = std::function<Reading(Trial&, Rank&)>;

/// measure_ddp for any layout. Pass the user's own place, and in `identity` whatever else tells
/// their call from another, such as the type of their step.
Report measure_ranks(std::string_view operation, const Layout& layout, const Ranks& ranks,
                     const Options& options, const RankTrial& body, std::string_view identity = "",
                     std::source_location place = std::source_location::current());

}  // namespace xray::detail
