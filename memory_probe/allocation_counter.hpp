// Counting, and failing, the CPU tensor allocations of one thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "probe_model/allocator/allocator_wrapper.hpp"

namespace xray::detail {

/// Any thread may free a tensor, but only the thread that made the counter adds to these.
struct AllocationCounts {
  std::atomic<int64_t> live = 0;
  int64_t peak = 0;
  int64_t allocations = 0;
};

/// Counts the tensor memory that this thread allocates while the counter lives. Counters nest, and
/// other threads are left alone.
class AllocationCounter {
 public:
  /// Gets the bytes asked for and those now live. True makes the allocation throw OutOfMemoryError.
  using Refuse = std::function<bool(int64_t bytes, int64_t live)>;

  /// Throws std::runtime_error if a CPU allocator of higher priority is installed.
  explicit AllocationCounter(Refuse refuse = {});

  int64_t live_bytes() const { return counts_->live; }
  int64_t peak_bytes() const { return counts_->peak; }
  int64_t allocations() const { return counts_->allocations; }
  /// Starts the peak from the bytes now live, and the count from zero.
  void restart();
  /// Whether the storage that starts here is among the live bytes.
  bool counts(const void* data) const { return wrapper_.awaits(data); }

 private:
  std::shared_ptr<AllocationCounts> counts_;
  AllocatorWrapper wrapper_;
};

/// After a backward pass fails, autograd holds its pending gradients until this thread's next one.
/// This frees them by running an empty backward pass, which allocates nothing.
void release_failed_backward();

}  // namespace xray::detail
