#include "memory_probe/meter.hpp"

#include <torch/types.h>

#include <atomic>

#include "xray/oom/oom_faults.hpp"

namespace xray::detail {

/// Any thread may free a tensor; only the meter's own allocates.
struct Tally {
  std::atomic<int64_t> live = 0;
  int64_t peak = 0;
  int64_t allocations = 0;
};

namespace {

AllocatorTap::Hooks counting(const std::shared_ptr<Tally>& tally, Meter::Refuse refuse) {
  const auto before = [tally, refuse = std::move(refuse)](int64_t bytes) {
    // Without a stack trace, whose symbols take longer to look up than the step takes to run.
    if (refuse && refuse(bytes, tally->live))
      throw c10::OutOfMemoryError(injected_error_text(bytes));
    return Block();
  };
  const auto after = [tally](const void*, int64_t bytes) {
    tally->peak = std::max(tally->peak, tally->live += bytes);
    ++tally->allocations;
    return [tally, bytes](const Block&) { tally->live -= bytes; };
  };
  return {before, after};
}

}  // namespace

Meter::Meter(Refuse refuse)
    : tally_(std::make_shared<Tally>()), tap_(counting(tally_, std::move(refuse))) {
  if (!tap_.works()) {
    throw std::runtime_error(
        "cannot watch LibTorch's CPU allocator: the program has installed one with a priority "
        "above 0. Install it with priority 0.");
  }
}

int64_t Meter::live_bytes() const { return tally_->live; }
int64_t Meter::peak_bytes() const { return tally_->peak; }
int64_t Meter::allocations() const { return tally_->allocations; }

void Meter::restart() {
  tally_->peak = tally_->live;
  tally_->allocations = 0;
}

bool Meter::counts(const void* data) const { return tap_.awaits(data); }

void release_failed_backward() {
  if (c10::InferenceMode::is_enabled()) return;
  torch::empty({0}, torch::requires_grad()).backward(torch::empty({0}));
}

}  // namespace xray::detail
