// The batching that the scenarios share. None of the faults is in here.
#pragma once

#include <torch/types.h>

#include <vector>

#include "token_xray/sequences.hpp"

namespace xray::scenarios {

inline constexpr int64_t kIgnore = -100;

/// Each is [rows, length]. The labels are not shifted, and are kIgnore at padding.
struct Collated {
  torch::Tensor ids;
  torch::Tensor labels;
  torch::Tensor mask;
  torch::Tensor positions;
};

enum class Side { right, left };

Collated pad(const Sequences& sequences, Side side = Side::right, int64_t pad_id = kPadId);

/// One row, with positions that restart. Every token is its own label.
Collated pack(const Sequences& sequences);

/// Consecutive micro-batches.
std::vector<Sequences> chunks(const Sequences& sequences, size_t size);

/// Σ (length - 1)
double count_targets(const Sequences& sequences);

/// [rows, length - 1]: the cross-entropy of each position against the next label, and 0 at kIgnore.
torch::Tensor token_losses(const torch::Tensor& logits, const torch::Tensor& labels,
                           double label_smoothing = 0);

/// [rows, length - 1]: whether token_losses scores the position.
torch::Tensor scored(const torch::Tensor& labels);

}  // namespace xray::scenarios
