#include "scenarios/leak_loops.hpp"

#include <ATen/CPUGeneratorImpl.h>

namespace xray::scenarios {

LaidOut lay_out(const Sequences& sequences, const RowShape& shape) {
  std::vector<torch::Tensor> rows;  // [length, 3]: id, position, document
  for (size_t first = 0; first < sequences.size(); first += shape.per_row) {
    std::vector<int64_t> row;
    for (size_t i = first; i < std::min(first + shape.per_row, sequences.size()); ++i) {
      for (int64_t t = 0; t < std::ssize(sequences[i]); ++t) {
        row.insert(row.end(), {sequences[i][t], t, static_cast<int64_t>(i - first + 1)});
      }
    }
    rows.push_back(torch::tensor(row).view({-1, 3}));
  }
  const auto columns =
      torch::pad_sequence(rows, true, 0, shape.pad_left ? "left" : "right").unbind(2);
  return {columns[0].masked_fill(columns[2] == 0, shape.pad_id),
          columns[0].masked_fill(columns[1] == 0, -100), columns[1], columns[2]};
}

torch::Tensor same_document(const torch::Tensor& documents) {
  return documents.unsqueeze(2) == documents.unsqueeze(1);
}

Mixer::Mixer(Layer layer) : layer_(layer) {
  constexpr int64_t kVocab = 64, kWidth = 8;
  const at::Generator generator = at::detail::createCPUGenerator(0);
  const auto random = [&](const char* name, at::IntArrayRef shape) {
    return register_parameter(name, torch::randn(shape, generator, torch::kFloat64));
  };
  embedding_ = random("embedding", {kVocab, kWidth});
  taps_ = random("taps", {kTaps, kWidth});
  norm_ = random("norm", {kWidth});
  head_ = random("head", {kVocab, kWidth});
}

torch::Tensor Mixer::loss(const torch::Tensor& ids, const torch::Tensor& labels,
                          const torch::Tensor& documents) {
  const int64_t length = ids.size(1);
  const torch::Tensor x = torch::embedding(embedding_, ids);  // [rows, length, width]
  const torch::Tensor document = documents.defined() ? documents : torch::zeros_like(ids);
  // The recurrence s[t] = s[t - 1] / 2 + x[t] is unrolled into one tap for each step back.
  const bool recurs = layer_ == Layer::recurrence;
  torch::Tensor mixed = x;
  for (int64_t back = 0; back < (recurs ? length : std::min(kTaps, length)); ++back) {
    const torch::Tensor reached =
        (document.roll(back, 1) == document) & (torch::arange(length) >= back);
    const torch::Tensor tap = recurs ? taps_[0] * std::pow(0.5, back) : taps_[back];
    mixed = mixed + x.roll(back, 1) * reached.unsqueeze(2) * tap;
  }
  const torch::Tensor logits = torch::linear(torch::rms_norm(mixed, x.size(2), norm_), head_);
  return torch::cross_entropy_loss(logits.slice(1, 0, -1).flatten(0, 1),
                                   labels.slice(1, 1).flatten());
}

}  // namespace xray::scenarios
