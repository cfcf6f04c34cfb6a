#include "probe_model/allocator_tap.hpp"

#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace xray::detail {
namespace {

thread_local const AllocatorTap* innermost = nullptr;
thread_local bool reached = false;

}  // namespace

/// Stands in front of LibTorch's CPU allocator. oneDNN needs a raw deleter and a context that is
/// the data pointer itself, so what is known about a block is kept in a map.
class TappedAllocator final : public c10::Allocator {
 public:
  /// Never destroyed: a storage keeps the allocator that it was born with.
  static TappedAllocator& instance() {
    static auto* allocator = new TappedAllocator;
    return *allocator;
  }

  /// Returns whether allocations pass through here.
  bool install() {
    const std::lock_guard lock(install_mutex_);
    ++users_;
    c10::Allocator* current = c10::GetCPUAllocator();
    if (current == this || (in_chain_ && leads_here(*current))) return true;
    inner_ = current;
    c10::SetCPUAllocator(this);
    in_chain_ = c10::GetCPUAllocator() == this;
    return in_chain_;
  }

  void uninstall() {
    const std::lock_guard lock(install_mutex_);
    if (--users_ > 0 || c10::GetCPUAllocator() != this) return;
    c10::SetCPUAllocator(inner_);
    in_chain_ = false;
  }

  c10::DataPtr allocate(size_t bytes) override {
    reached = true;
    if (innermost == nullptr || bytes == 0) return inner_.load()->allocate(bytes);
    for (const AllocatorTap* tap = innermost; tap != nullptr; tap = tap->outer_) {
      if (tap->hooks_.before) tap->hooks_.before(bytes);
    }
    c10::DataPtr real = inner_.load()->allocate(bytes);
    void* data = real.get();
    Block block{real.get_context(), real.get_deleter(), {}};
    for (const AllocatorTap* tap = innermost; tap != nullptr; tap = tap->outer_) {
      if (auto on_free = tap->hooks_.after(data, bytes))
        block.on_free.push_back(std::move(on_free));
    }
    if (block.on_free.empty()) return real;
    const std::lock_guard lock(blocks_mutex_);
    blocks_[data] = std::move(block);
    real.release_context();
    return {data, data, &release, real.device()};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_.load()->copy_data(to, from, bytes);
  }

 private:
  struct Block {
    void* context;
    c10::DeleterFnPtr deleter;
    std::vector<AllocatorTap::OnFree> on_free;
  };

  /// An allocator that a step installed may forward to this one. Standing in front of it as well
  /// would close a circle.
  static bool leads_here(c10::Allocator& allocator) {
    const AllocatorTap* taps = std::exchange(innermost, nullptr);
    reached = false;
    allocator.allocate(1);
    innermost = taps;
    return reached;
  }

  static void release(void* data) {
    TappedAllocator& self = instance();
    std::unique_lock lock(self.blocks_mutex_);
    const auto node = self.blocks_.extract(data);
    lock.unlock();
    // Raw memory is freed through whichever allocator is installed, so it may not be in the map.
    if (node.empty()) return self.inner_.load()->raw_deallocate(data);
    const Block& block = node.mapped();
    for (const auto& on_free : block.on_free) on_free();
    block.deleter(block.context);
  }

  std::mutex install_mutex_;
  int users_ = 0;
  /// Installed and not taken out since, so another allocator may have been put in front.
  bool in_chain_ = false;
  std::atomic<c10::Allocator*> inner_ = nullptr;

  std::mutex blocks_mutex_;
  std::unordered_map<const void*, Block> blocks_;
};

AllocatorTap::AllocatorTap(Hooks hooks)
    : hooks_(std::move(hooks)), outer_(innermost), works_(TappedAllocator::instance().install()) {
  innermost = this;
}

AllocatorTap::~AllocatorTap() {
  innermost = outer_;
  TappedAllocator::instance().uninstall();
}

}  // namespace xray::detail
