#include "probe_model/attention_rule.hpp"

#include <torch/torch.h>

#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

bool covers(const torch::Tensor& tensor, int64_t rows, const std::vector<int64_t>& rest) {
  return tensor.dim() > 0 && (tensor.size(0) == rows || tensor.size(0) == 1) &&
         tensor.sizes().slice(1).equals(rest);
}

/// [rows, length] document numbers -> [rows, 1, length, length]
torch::Tensor same_document(const torch::Tensor& documents) {
  return documents.unsqueeze(2).eq(documents.unsqueeze(1)).unsqueeze(1);
}

}  // namespace

void require_inputs(const torch::Tensor& input_ids, const Inputs& inputs, int64_t vocab) {
  require(input_ids.defined(), "Probe: input_ids is undefined.");
  require(input_ids.dim() == 2 && input_ids.numel() > 0,
          "Probe: input_ids must be [rows, length] and not empty, but its shape is ",
          input_ids.sizes(), ".");
  require(input_ids.scalar_type() == torch::kInt64 || input_ids.scalar_type() == torch::kInt32,
          "Probe: input_ids must hold int64 or int32, but holds ", input_ids.scalar_type(), ".");
  const auto [low, high] = torch::aminmax(input_ids);
  for (const int64_t id : {low.item<int64_t>(), high.item<int64_t>()}) {
    require(id >= 0 && id < vocab, "Probe: id ", id, " is outside the vocabulary, which is 0 to ",
            vocab - 1, ". Pad with id 0, and take any other special token from ids 1 to 7.");
  }

  const int64_t rows = input_ids.size(0);
  const int64_t length = input_ids.size(1);
  if (const torch::Tensor& mask = inputs.attention_mask; mask.defined()) {
    require(covers(mask, rows, {length}) || covers(mask, rows, {length, length}) ||
                covers(mask, rows, {1, length, length}),
            "Probe: attention_mask must be [rows, length], [rows, length, length] or [rows, 1, "
            "length, length] for input_ids of shape ",
            input_ids.sizes(), ", but its shape is ", mask.sizes(), ".");
  }
  if (const torch::Tensor& positions = inputs.position_ids; positions.defined()) {
    require(covers(positions, rows, {length}) || positions.sizes().equals({length}),
            "Probe: position_ids must match input_ids of shape ", input_ids.sizes(),
            ", but its shape is ", positions.sizes(), ".");
  }
  if (const torch::Tensor& starts = inputs.cumulative_lengths; starts.defined()) {
    require(
        starts.dim() == 1 && starts.size(0) >= 2 && starts[0].item<int64_t>() == 0 &&
            starts[-1].item<int64_t>() == rows * length && starts.diff().ge(0).all().item<bool>(),
        "Probe: cumulative_lengths must rise from 0 to the number of ids, ", rows * length, ".");
  }
}

torch::Tensor positions_of(const torch::Tensor& input_ids, const Inputs& inputs) {
  const int64_t length = input_ids.size(1);
  const torch::Tensor& given = inputs.position_ids;
  return (given.defined() ? given : torch::arange(length, input_ids.options()))
      .reshape({-1, length});
}

torch::Tensor attention_rule(const torch::Tensor& input_ids, const Inputs& inputs) {
  const int64_t length = input_ids.size(1);
  const torch::Tensor& mask = inputs.attention_mask;
  torch::Tensor allowed;
  const auto restrict_to = [&](const torch::Tensor& rule) {
    allowed = allowed.defined() ? allowed.logical_and(rule) : rule;
  };
  if (inputs.cumulative_lengths.defined()) {
    const torch::Tensor places = torch::arange(input_ids.numel(), input_ids.device());
    const torch::Tensor starts = inputs.cumulative_lengths.to(places).contiguous();
    restrict_to(
        same_document(torch::bucketize(places, starts, false, true).view(input_ids.sizes())));
  }
  if (mask.defined() && mask.dim() > 2) {
    const torch::Tensor whole = mask.reshape({-1, 1, length, length});
    if (whole.is_floating_point()) {
      return allowed.defined() ? torch::where(allowed, whole, -INFINITY) : whole;
    }
    restrict_to(whole.ne(0));
    return allowed;
  }
  if (mask.defined()) {
    if (!mask.all().item<bool>()) restrict_to(mask.ne(0).reshape({-1, 1, 1, length}));
  } else if (inputs.position_ids.defined()) {
    const torch::Tensor positions = positions_of(input_ids, inputs);
    const torch::Tensor restarts = positions.diff(1, 1, positions.narrow(1, 0, 1) - 1).ne(1);
    if (restarts.any().item<bool>()) restrict_to(same_document(restarts.cumsum(1)));
  }
  if (allowed.defined()) {
    restrict_to(torch::ones({length, length}, input_ids.options().dtype(torch::kBool)).tril());
  }
  return allowed;
}

}  // namespace xray::detail
