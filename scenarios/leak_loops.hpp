// The parts that the leak scenarios, their tests and their benchmark build batches from.
#pragma once

#include <torch/torch.h>

#include "token_xray/measure_leaks.hpp"

namespace xray::scenarios {

/// Each tensor is [rows, length].
struct LaidOut {
  torch::Tensor ids;
  /// -100 at padding and at each document's first token.
  torch::Tensor labels;
  /// Restarting at each document.
  torch::Tensor positions;
  /// 1, 2, 3... along each row, and 0 at padding.
  torch::Tensor documents;
};

struct RowShape {
  size_t per_row = 1;
  bool pad_left = false;
  int64_t pad_id = kPadId;
};

LaidOut lay_out(const Sequences& sequences, const RowShape& shape = {});
inline LaidOut one_pack(const Sequences& sequences) {
  return lay_out(sequences, {.per_row = sequences.size()});
}

/// [rows, length, length]: whether a query and a key have the same value.
torch::Tensor same_document(const torch::Tensor& documents);

/// A language model whose only way to mix tokens is a causal convolution or a linear recurrence.
class Mixer : public torch::nn::Module {
 public:
  enum class Layer { convolution, recurrence };
  static constexpr int64_t kTaps = 4;

  explicit Mixer(Layer layer);

  /// The mean loss. `documents` may be undefined.
  torch::Tensor loss(const torch::Tensor& ids, const torch::Tensor& labels,
                     const torch::Tensor& documents = {});

 private:
  Layer layer_;
  torch::Tensor embedding_, taps_, norm_, head_;
};

}  // namespace xray::scenarios
