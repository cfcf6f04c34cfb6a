// Counting, and failing, the CPU tensor allocations of one thread.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "probe_model/allocator_tap.hpp"

namespace xray::detail {

struct Tally;

/// Counts the tensor memory that this thread allocates while the meter lives. Meters nest, and
/// other threads are left alone.
class Meter {
 public:
  /// Given the bytes asked for and those now live; true throws c10::OutOfMemoryError.
  using Refuse = std::function<bool(int64_t bytes, int64_t live)>;

  /// Throws std::runtime_error if a CPU allocator of higher priority is installed.
  explicit Meter(Refuse refuse = {});

  int64_t live_bytes() const;
  int64_t peak_bytes() const;
  int64_t allocations() const;
  /// Starts the peak from the bytes now live, and the count from zero.
  void restart();
  /// Whether the storage that starts here is among the live bytes.
  bool counts(const void* data) const;

 private:
  std::shared_ptr<Tally> tally_;
  AllocatorTap tap_;
};

/// After a backward pass fails, autograd holds its pending gradients until this thread's next one.
/// This is that next one, and allocates nothing.
void release_failed_backward();

}  // namespace xray::detail
