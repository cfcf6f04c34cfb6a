#include "probe_model/gather.hpp"

#include <sys/mman.h>
#include <torch/torch.h>

#include <memory>

namespace xray::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Filling fresh memory costs mostly page faults, and huge pages need 512 times fewer.
void ask_for_huge_pages(const torch::Tensor& fresh) {
  constexpr size_t kHugePage = size_t{2} << 20;
  void* begin = fresh.data_ptr();
  size_t bytes = fresh.nbytes();
  if (fresh.is_cpu() && std::align(kHugePage, kHugePage, begin, bytes) != nullptr) {
    madvise(begin, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

struct GatherRows : torch::autograd::Function<GatherRows> {
  static torch::Tensor forward(AutogradContext* context, const torch::Tensor& table,
                               const torch::Tensor& ids) {
    context->save_for_backward({ids});
    context->saved_data["rows"] = table.size(0);
    // The result must not be a view, or the step could not change it in place.
    torch::Tensor result = torch::empty({ids.size(0), ids.size(1), table.size(1)}, table.options());
    ask_for_huge_pages(result);
    torch::Tensor flat = result.flatten(0, 1);
    torch::index_select_out(flat, table, 0, ids.flatten());
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    return {torch::embedding_dense_backward(gradients[0], context->get_saved_variables()[0],
                                            context->saved_data["rows"].toInt(), -1, false),
            {}};
  }
};

}  // namespace

torch::Tensor gather_rows(const torch::Tensor& table, const torch::Tensor& ids) {
  return GatherRows::apply(table, ids);
}

}  // namespace xray::detail
