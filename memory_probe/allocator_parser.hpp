// LibTorch's own parser of allocator settings. Its state belongs to the whole process, so only a
// process that trains nothing may call these.
#pragma once

#include <optional>
#include <string>

#include "memory_probe/allocator_advice.hpp"

namespace xray::detail {

/// This LibTorch, platform and environment. Without an accelerator the vendor is NVIDIA.
Installation this_installation();

/// Such as "cuda, devices: 2". Nothing if this LibTorch is built for CPUs only.
std::optional<std::string> accelerator_name();

/// The setting that LibTorch took from the environment, or nothing if it refuses it. Call this
/// before check_option.
std::optional<std::string> setting_in_force();

/// An OptionCheck. It removes the allocator variables from this process's environment.
std::optional<std::string> check_option(const std::string& option);

}  // namespace xray::detail
