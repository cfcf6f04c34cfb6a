#pragma once

#include "memory_probe/allocation_counter.hpp"

namespace xray::detail {
using Meter = AllocationCounter;
}  // namespace xray::detail
