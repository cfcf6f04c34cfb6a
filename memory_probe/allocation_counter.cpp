#include "memory_probe/allocation_counter.hpp"

#include <torch/types.h>

#include "xray/oom/oom_faults.hpp"

namespace xray::detail {

namespace {

AllocatorWrapper::Hooks counting(const std::shared_ptr<AllocationCounts>& counts,
                                 AllocationCounter::Refuse refuse) {
  const auto before = [counts, refuse = std::move(refuse)](int64_t bytes) {
    // The error gets no stack trace, whose symbols take longer to look up than the step to run.
    if (refuse && refuse(bytes, counts->live))
      throw c10::OutOfMemoryError(injected_error_text(bytes));
    return Block();
  };
  const auto after = [counts](const void*, int64_t bytes) {
    counts->peak = std::max(counts->peak, counts->live += bytes);
    ++counts->allocations;
    return [counts, bytes](const Block&) { counts->live -= bytes; };
  };
  return {before, after};
}

}  // namespace

AllocationCounter::AllocationCounter(Refuse refuse)
    : counts_(std::make_shared<AllocationCounts>()),
      wrapper_(counting(counts_, std::move(refuse))) {
  if (!wrapper_.works()) {
    throw std::runtime_error(
        "cannot watch LibTorch's CPU allocator: the program has installed one with a priority "
        "above 0. Install it with priority 0.");
  }
}

void AllocationCounter::restart() {
  counts_->peak = counts_->live;
  counts_->allocations = 0;
}

void release_failed_backward() {
  if (c10::InferenceMode::is_enabled()) return;
  torch::empty({0}, torch::requires_grad()).backward(torch::empty({0}));
}

}  // namespace xray::detail
