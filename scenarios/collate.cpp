#include "scenarios/collate.hpp"

#include <torch/torch.h>

#include <algorithm>

namespace xray::scenarios {
namespace {

torch::Tensor tensor_of(const std::vector<int64_t>& ids) {
  return torch::from_blob(const_cast<int64_t*>(ids.data()), {std::ssize(ids)}, torch::kInt64)
      .clone();
}

}  // namespace

Collated pad(const Sequences& sequences, Side side, int64_t pad_id) {
  int64_t width = 0;
  for (const auto& sequence : sequences) width = std::max(width, std::ssize(sequence));
  const torch::Tensor ids = torch::full({std::ssize(sequences), width}, pad_id, torch::kInt64);
  const torch::Tensor mask = torch::zeros_like(ids);
  for (int64_t row = 0; row < std::ssize(sequences); ++row) {
    const int64_t length = sequences[row].size();
    const int64_t start = side == Side::left ? width - length : 0;
    ids[row].narrow(0, start, length).copy_(tensor_of(sequences[row]));
    mask[row].narrow(0, start, length).fill_(1);
  }
  return {ids, ids.masked_fill(mask == 0, kIgnore), mask, (mask.cumsum(1) - 1).clamp_min(0)};
}

Collated pack(const Sequences& sequences) {
  std::vector<torch::Tensor> ids, positions;
  for (const auto& sequence : sequences) {
    ids.push_back(tensor_of(sequence));
    positions.push_back(torch::arange(std::ssize(sequence)));
  }
  const torch::Tensor row = torch::cat(ids).unsqueeze(0);
  return {row, row.clone(), torch::ones_like(row), torch::cat(positions).unsqueeze(0)};
}

std::vector<Sequences> chunks(const Sequences& sequences, size_t size) {
  std::vector<Sequences> all;
  for (size_t i = 0; i < sequences.size(); i += size) {
    all.emplace_back(sequences.begin() + i,
                     sequences.begin() + std::min(i + size, sequences.size()));
  }
  return all;
}

double count_targets(const Sequences& sequences) {
  double count = 0;
  for (const auto& sequence : sequences) count += sequence.size() - 1;
  return count;
}

torch::Tensor token_losses(const torch::Tensor& logits, const torch::Tensor& labels,
                           double label_smoothing) {
  // Shifting the labels spares a copy of the logits.
  const torch::Tensor next = torch::constant_pad_nd(labels.slice(1, 1), {0, 1}, kIgnore);
  return torch::cross_entropy_loss(logits.flatten(0, 1), next.flatten(), {}, at::Reduction::None,
                                   kIgnore, label_smoothing)
      .view(labels.sizes())
      .slice(1, 0, -1);
}

torch::Tensor scored(const torch::Tensor& labels) { return labels.slice(1, 1) != kIgnore; }

}  // namespace xray::scenarios
