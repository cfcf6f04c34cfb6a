#pragma once

#include "probe_model/allocator_tap.hpp"

namespace xray::detail {

/// The size from which a tensor is worth huge pages, as in NumPy.
inline constexpr size_t kLargeTensor = size_t{4} << 20;

/// Asks the kernel to back this thread's large tensors with huge pages. glibc maps fresh pages for
/// each of them, and in pages of 4 kB the faults take longer than the loss does.
AllocatorTap::Hooks huge_pages();

}  // namespace xray::detail
