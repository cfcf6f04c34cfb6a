#pragma once

#include <source_location>
#include <string_view>

#include "probe_model/measurements.hpp"
#include "token_xray/ranks.hpp"

namespace xray::detail {

/// Starts these ranks. They recognise the call by the step's type, the batch and its place.
Launcher launcher_of(std::string_view operation, const Ranks& ranks, const char* step_type,
                     std::source_location place);

}  // namespace xray::detail
