#include "memory_probe/meter.hpp"

#include <c10/core/CPUAllocator.h>
#include <torch/types.h>

#include <atomic>
#include <mutex>
#include <unordered_map>

#include "xray/oom_faults.hpp"

namespace xray::detail {

struct Tally {
  std::shared_ptr<Tally> outer;
  Meter::Refuse refuse;
  /// Any thread may free a tensor; only the meter's own allocates.
  std::atomic<int64_t> live = 0;
  int64_t peak = 0;
  int64_t allocations = 0;
};

namespace {

thread_local const std::shared_ptr<Tally>* innermost = nullptr;

/// Stands in front of LibTorch's CPU allocator. oneDNN needs a raw deleter and a context that is
/// the data pointer itself, so what is known about a block is kept in a map.
class MeteredAllocator final : public c10::Allocator {
 public:
  /// Never destroyed: a storage keeps the allocator that it was born with.
  static MeteredAllocator& instance() {
    static auto* allocator = new MeteredAllocator;
    return *allocator;
  }

  void install() {
    const std::lock_guard lock(mutex_);
    if (users_ == 0) {
      if (c10::GetCPUAllocator() != this) inner_ = c10::GetCPUAllocator();
      c10::SetCPUAllocator(this);
      if (c10::GetCPUAllocator() != this) {
        throw std::runtime_error(
            "cannot watch LibTorch's CPU allocator: the program has installed one with a priority "
            "above 0. Install it with priority 0.");
      }
    }
    ++users_;
  }

  void uninstall() {
    const std::lock_guard lock(mutex_);
    if (--users_ == 0 && c10::GetCPUAllocator() == this) c10::SetCPUAllocator(inner_);
  }

  c10::DataPtr allocate(size_t size) override {
    if (innermost == nullptr || size == 0) return inner_.load()->allocate(size);
    const auto bytes = static_cast<int64_t>(size);
    for (const Tally* tally = innermost->get(); tally != nullptr; tally = tally->outer.get()) {
      const bool refused = tally->refuse && tally->refuse(bytes, tally->live);
      // Without a stack trace, whose symbols take longer to look up than the step takes to run.
      if (refused) throw c10::OutOfMemoryError(injected_error_text(bytes));
    }
    c10::DataPtr real = inner_.load()->allocate(size);
    for (Tally* tally = innermost->get(); tally != nullptr; tally = tally->outer.get()) {
      tally->peak = std::max(tally->peak, tally->live += bytes);
      ++tally->allocations;
    }
    void* data = real.get();
    const std::lock_guard lock(mutex_);
    blocks_[data] = {real.get_context(), real.get_deleter(), bytes, *innermost};
    real.release_context();
    return {data, data, &release, real.device()};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_.load()->copy_data(to, from, bytes);
  }

  bool counted_by(const Tally* wanted, const void* data) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(data);
    const Tally* tally = found == blocks_.end() ? nullptr : found->second.tally.get();
    while (tally != nullptr && tally != wanted) tally = tally->outer.get();
    return tally != nullptr;
  }

 private:
  struct Block {
    void* context;
    c10::DeleterFnPtr deleter;
    int64_t bytes;
    std::shared_ptr<Tally> tally;
  };

  static void release(void* data) {
    MeteredAllocator& self = instance();
    std::unique_lock lock(self.mutex_);
    const auto node = self.blocks_.extract(data);
    lock.unlock();
    // Raw memory is freed through whichever allocator is installed, so it may not be ours.
    if (node.empty()) return self.inner_.load()->raw_deallocate(data);
    const Block& block = node.mapped();
    for (Tally* tally = block.tally.get(); tally != nullptr; tally = tally->outer.get()) {
      tally->live -= block.bytes;
    }
    block.deleter(block.context);
  }

  std::mutex mutex_;
  int users_ = 0;
  std::atomic<c10::Allocator*> inner_ = nullptr;
  std::unordered_map<const void*, Block> blocks_;
};

}  // namespace

Meter::Meter(Refuse refuse) : tally_(std::make_shared<Tally>()), outer_(innermost) {
  if (outer_ != nullptr) tally_->outer = *outer_;
  tally_->refuse = std::move(refuse);
  MeteredAllocator::instance().install();
  innermost = &tally_;
}

Meter::~Meter() {
  innermost = outer_;
  tally_->refuse = nullptr;
  MeteredAllocator::instance().uninstall();
}

int64_t Meter::live_bytes() const { return tally_->live; }
int64_t Meter::peak_bytes() const { return tally_->peak; }
int64_t Meter::allocations() const { return tally_->allocations; }

void Meter::restart() {
  tally_->peak = tally_->live;
  tally_->allocations = 0;
}

bool Meter::counts(const void* data) const {
  return MeteredAllocator::instance().counted_by(tally_.get(), data);
}

void release_failed_backward() {
  if (c10::InferenceMode::is_enabled()) return;
  torch::empty({0}, torch::requires_grad()).backward(torch::empty({0}));
}

}  // namespace xray::detail
