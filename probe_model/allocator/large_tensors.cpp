#include "probe_model/allocator/large_tensors.hpp"

#include <sys/mman.h>

#include <map>
#include <memory>
#include <mutex>

namespace xray::detail {
namespace {

void ask_for_huge_pages(void* data, size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

/// Freed blocks by size. Any thread may free one.
class Pool {
 public:
  /// Empty if no block fits. The step has then moved on to other sizes, so the pool frees its
  /// blocks, except far larger ones: those held logits, and the next forward pass will want them
  /// again.
  Block take(size_t bytes) {
    const std::lock_guard lock(mutex_);
    const auto next = free_.lower_bound(bytes);
    if (next != free_.end() && next->first <= 2 * bytes)
      return std::move(free_.extract(next).mapped());
    free_.erase(free_.begin(), free_.upper_bound(4 * bytes));
    return {};
  }

  void keep(Block block) {
    const std::lock_guard lock(mutex_);
    free_.emplace(block.bytes, std::move(block));
  }

 private:
  std::mutex mutex_;
  std::multimap<size_t, Block> free_;
};

}  // namespace

AllocatorWrapper::Hooks recycle_large_tensors() {
  const auto pool = std::make_shared<Pool>();
  const auto before = [pool](size_t bytes) {
    return bytes < kLargeTensor ? Block() : pool->take(bytes);
  };
  const auto after = [weak = std::weak_ptr(pool)](void* data,
                                                  size_t bytes) -> AllocatorWrapper::OnFree {
    if (bytes < kLargeTensor) return {};
    ask_for_huge_pages(data, bytes);
    return [weak](Block& block) {
      if (const auto pool = weak.lock(); pool && block.memory) pool->keep(std::move(block));
    };
  };
  return {before, after};
}

}  // namespace xray::detail
