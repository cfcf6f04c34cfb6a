#include "probe_model/huge_pages.hpp"

#include <sys/mman.h>

#include <memory>

namespace xray::detail {

AllocatorTap::Hooks huge_pages() {
  return {.before = {}, .after = [](void* data, size_t bytes) -> AllocatorTap::OnFree {
            constexpr size_t kHugePage = size_t{2} << 20;
            if (bytes >= kLargeTensor && std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
              madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
            }
            return {};
          }};
}

}  // namespace xray::detail
