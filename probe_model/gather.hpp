#pragma once

#include <torch/types.h>

namespace xray::detail {

/// torch::embedding(table, ids) for ids of shape [rows, length], made for large results.
torch::Tensor gather_rows(const torch::Tensor& table, const torch::Tensor& ids);

}  // namespace xray::detail
