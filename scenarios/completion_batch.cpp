#include "scenarios/completion_batch.hpp"

#include <torch/torch.h>

namespace xray::scenarios {

CompletionBatch::CompletionBatch(std::span<const Sample> rows) {
  int64_t left = 0;
  int64_t right = 0;
  for (const Sample& row : rows) {
    left = std::max(left, std::ssize(row.prompt));
    right = std::max(right, std::ssize(row.completion));
  }
  ids = torch::full({std::ssize(rows), left + right}, kPadId);
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    const torch::Tensor own = torch::tensor(rows[i].ids());
    ids[i].narrow(0, left - rows[i].prompt.size(), own.size(0)).copy_(own);
  }
  mask = ids.slice(1, left).ne(kPadId).to(torch::kFloat64);
}

torch::Tensor CompletionBatch::log_probs(Probe& model, double temperature) const {
  const torch::Tensor logits = model.forward(ids, {.attention_mask = ids.ne(kPadId)});
  return log_probs(logits / temperature);
}

torch::Tensor CompletionBatch::log_probs(const torch::Tensor& logits) const {
  const int64_t width = mask.size(1);
  const torch::Tensor targets = ids.slice(1, -width).unsqueeze(2);
  return logits.slice(1, -width - 1, -1).log_softmax(2).gather(2, targets).squeeze(2);
}

torch::Tensor padded(std::span<const Sample> rows, std::vector<double> Sample::* values) {
  std::vector<torch::Tensor> each;
  for (const Sample& row : rows) each.push_back(torch::tensor(row.*values, torch::kFloat64));
  return torch::pad_sequence(each, /*batch_first=*/true);
}

torch::Tensor group_advantages(std::span<const Sample> rows, int64_t group_size, bool scaled) {
  std::vector<double> each;
  for (const Sample& row : rows) each.push_back(row.reward);
  const torch::Tensor rewards = torch::tensor(each, torch::kFloat64).view({-1, group_size});
  const torch::Tensor centred = rewards - rewards.mean(1, /*keepdim=*/true);
  return (scaled ? centred / (rewards.std(1, /*unbiased=*/true, /*keepdim=*/true) + 1e-4) : centred)
      .view({-1, 1});
}

torch::Tensor clipped_loss(const torch::Tensor& ratio, const torch::Tensor& advantage, double low,
                           double high) {
  return -torch::min(ratio * advantage, ratio.clamp(low, high) * advantage);
}

}  // namespace xray::scenarios
