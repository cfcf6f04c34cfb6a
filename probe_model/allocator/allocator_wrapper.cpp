#include "probe_model/allocator/allocator_wrapper.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>

namespace xray::detail {
namespace {

thread_local const AllocatorWrapper* innermost = nullptr;
thread_local bool reached = false;
std::atomic<uint64_t> taps_made = 0;

}  // namespace

/// Wraps LibTorch's CPU allocator. oneDNN needs a raw deleter and a context that is
/// the data pointer itself, so what is known about a block is kept in a map.
class HookedAllocator final : public c10::Allocator {
 public:
  /// Never destroyed: a storage keeps a pointer to the allocator that made it.
  static HookedAllocator& instance() {
    static auto* allocator = new HookedAllocator;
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
    Allocation allocation;
    for (const AllocatorWrapper* wrapper = innermost; wrapper != nullptr;
         wrapper = wrapper->outer_) {
      if (Block offer = wrapper->hooks_.before(bytes); offer.memory)
        allocation.block = std::move(offer);
    }
    if (!allocation.block.memory) allocation.block = {inner_.load()->allocate(bytes), bytes};
    void* data = allocation.block.memory.get();
    for (const AllocatorWrapper* wrapper = innermost; wrapper != nullptr;
         wrapper = wrapper->outer_) {
      if (auto on_free = wrapper->hooks_.after(data, bytes))
        allocation.on_free.emplace_back(wrapper->id_, std::move(on_free));
    }
    if (allocation.on_free.empty()) return std::move(allocation.block.memory);
    const std::lock_guard lock(allocations_mutex_);
    Allocation& entry = allocations_[data];
    // Raw memory that was freed while no hooks were installed has left its entry behind.
    entry.block.memory.release_context();
    entry = std::move(allocation);
    return {data, data, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    inner_.load()->copy_data(to, from, bytes);
  }

  bool awaits(uint64_t wrapper, const void* data) {
    const std::lock_guard lock(allocations_mutex_);
    const auto found = allocations_.find(data);
    return found != allocations_.end() &&
           std::ranges::any_of(found->second.on_free,
                               [&](const auto& one) { return one.first == wrapper; });
  }

 private:
  struct Allocation {
    Block block;
    /// With the id of the AllocatorWrapper that asked for it.
    c10::SmallVector<std::pair<uint64_t, AllocatorWrapper::OnFree>, 2> on_free;
  };

  /// An allocator that a step installed may forward to this one. Wrapping that one as well
  /// would recurse without end.
  static bool leads_here(c10::Allocator& allocator) {
    const AllocatorWrapper* wrappers = std::exchange(innermost, nullptr);
    reached = false;
    allocator.allocate(1);
    innermost = wrappers;
    return reached;
  }

  static void release(void* data) {
    HookedAllocator& self = instance();
    std::unique_lock lock(self.allocations_mutex_);
    const auto node = self.allocations_.extract(data);
    lock.unlock();
    // Raw memory is freed through whichever allocator is installed, so it may not be in the map.
    if (node.empty()) return self.inner_.load()->raw_deallocate(data);
    Allocation& allocation = node.mapped();
    for (const auto& [wrapper, on_free] : allocation.on_free) on_free(allocation.block);
  }

  std::mutex install_mutex_;
  int users_ = 0;
  /// Installed and not taken out since, so another allocator may have been put in front.
  bool in_chain_ = false;
  std::atomic<c10::Allocator*> inner_ = nullptr;

  std::mutex allocations_mutex_;
  std::unordered_map<const void*, Allocation> allocations_;
};

AllocatorWrapper::AllocatorWrapper(Hooks hooks)
    : hooks_(std::move(hooks)),
      id_(taps_made++),
      outer_(innermost),
      works_(HookedAllocator::instance().install()) {
  innermost = this;
}

AllocatorWrapper::~AllocatorWrapper() {
  innermost = outer_;
  HookedAllocator::instance().uninstall();
}

bool AllocatorWrapper::awaits(const void* data) const {
  return HookedAllocator::instance().awaits(id_, data);
}

}  // namespace xray::detail
