// Watching the CPU tensor allocations of one thread.
#pragma once

#include <cstddef>
#include <functional>

namespace xray::detail {

/// Calls its hooks for this thread's allocations while it lives. Taps nest, and other threads are
/// left alone. LibTorch has its own allocator back when the last tap ends.
class AllocatorTap {
 public:
  /// Called when a block is freed, on any thread and perhaps after the tap has ended.
  using OnFree = std::function<void()>;

  struct Hooks {
    /// May be empty, and may throw to refuse the allocation.
    std::function<void(size_t bytes)> before;
    /// The block is still untouched. The result may be empty.
    std::function<OnFree(void* data, size_t bytes)> after;
  };

  explicit AllocatorTap(Hooks hooks);
  ~AllocatorTap();
  AllocatorTap(const AllocatorTap&) = delete;
  AllocatorTap& operator=(const AllocatorTap&) = delete;

  /// False if the program has installed a CPU allocator of a priority above 0.
  bool works() const { return works_; }

 private:
  friend class TappedAllocator;

  Hooks hooks_;
  const AllocatorTap* outer_;
  bool works_;
};

}  // namespace xray::detail
