// The batching that the preference and RL scenarios share.
#pragma once

#include <span>

#include "token_xray/measure_samples.hpp"

namespace xray::scenarios {

/// Prompts padded on the left and completions on the right, as generation leaves them.
struct CompletionBatch {
  explicit CompletionBatch(std::span<const Sample> rows);

  /// [rows, longest completion], also at padding.
  torch::Tensor log_probs(Probe& model, double temperature = 1) const;
  /// The same from logits [rows, length, V].
  torch::Tensor log_probs(const torch::Tensor& logits) const;

  torch::Tensor ids;   ///< [rows, length]
  torch::Tensor mask;  ///< [rows, longest completion], 1 at a completion's tokens
};

/// [rows, longest completion], from one number per completion token.
torch::Tensor padded(std::span<const Sample> rows, std::vector<double> Sample::* values);

/// [rows, 1]: each reward less its group's mean and, if `scaled`, over its deviation + 1e-4.
torch::Tensor group_advantages(std::span<const Sample> rows, int64_t group_size,
                               bool scaled = true);

/// PPO's loss of each token.
torch::Tensor clipped_loss(const torch::Tensor& ratio, const torch::Tensor& advantage,
                           double low = 0.8, double high = 1.2);

}  // namespace xray::scenarios
