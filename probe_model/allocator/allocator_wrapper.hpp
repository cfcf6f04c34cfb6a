// Hooks on the CPU tensor allocations of one thread.
#pragma once

#include <c10/core/Allocator.h>

#include <cstddef>
#include <cstdint>
#include <functional>

namespace xray::detail {

/// Memory from the program's allocator, which goes back to it when this is destroyed.
struct Block {
  c10::DataPtr memory;
  size_t bytes = 0;
};

/// Calls its hooks for this thread's allocations while it lives. Instances nest, and other threads
/// are left alone. LibTorch has its own allocator back when the last instance ends.
class AllocatorWrapper {
 public:
  /// Called when a block is freed, on any thread and perhaps after the AllocatorWrapper has ended.
  /// It may take the memory, unless another hook already has.
  using OnFree = std::function<void(Block&)>;

  struct Hooks {
    /// May throw to refuse the allocation, or return a block to use for it.
    std::function<Block(size_t bytes)> before;
    /// The tensor is not written yet. The result may be empty.
    std::function<OnFree(void* data, size_t bytes)> after;
  };

  explicit AllocatorWrapper(Hooks hooks);
  ~AllocatorWrapper();
  AllocatorWrapper(const AllocatorWrapper&) = delete;
  AllocatorWrapper& operator=(const AllocatorWrapper&) = delete;

  /// False if the program has installed a CPU allocator of a priority above 0.
  bool works() const { return works_; }
  /// Whether these hooks will be told when the block that starts here is freed.
  bool awaits(const void* data) const;

 private:
  friend class HookedAllocator;

  Hooks hooks_;
  /// Identifies this instance. Its address could be that of an earlier one.
  uint64_t id_;
  const AllocatorWrapper* outer_;
  bool works_;
};

}  // namespace xray::detail
