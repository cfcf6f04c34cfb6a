#pragma once

#include "probe_model/allocator/allocator_wrapper.hpp"

namespace xray::detail {

inline constexpr size_t kLargeTensor = size_t{4} << 20;

/// Spares a step the page faults of its large tensors. glibc maps fresh pages for each one, and the
/// faults take longer than the loss does. So freed blocks are used again while these hooks are
/// installed, and new ones ask for huge pages.
AllocatorWrapper::Hooks recycle_large_tensors();

}  // namespace xray::detail
