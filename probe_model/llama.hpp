// A LLaMA: RMSNorm, rotary positions, causal attention and SwiGLU, with no biases.
#pragma once

#include <torch/nn/module.h>

#include <memory>
#include <vector>

namespace xray::detail {

inline constexpr int64_t kHeadSize = 8;

struct LlamaSizes {
  int64_t vocab;
  int64_t hidden;
  int64_t layers;
  int64_t heads;
  int64_t intermediate;
  double norm_epsilon;
};

class DecoderLayer : public torch::nn::Module {
 public:
  DecoderLayer(const LlamaSizes& sizes, torch::Generator& random);

  /// x: [rows, length, hidden]; angles: [rows or 1, 1, length, kHeadSize]; no mask means causal.
  torch::Tensor forward(torch::Tensor x, const torch::Tensor& angles, const torch::Tensor& mask);

  torch::Tensor attention_norm, q_proj, k_proj, v_proj, o_proj;
  torch::Tensor mlp_norm, gate_proj, up_proj, down_proj;

 private:
  double norm_epsilon_;
};

/// Starts in float64, with random layers. The embedding and the head are the caller's.
class Llama : public torch::nn::Module {
 public:
  Llama(const LlamaSizes& sizes, const torch::Tensor& embedding, const torch::Tensor& head,
        torch::Generator& random);

  /// [rows, length, hidden] embedded ids -> the same shape, before the final norm.
  torch::Tensor run_layers(torch::Tensor x, const torch::Tensor& positions,
                           const torch::Tensor& mask);
  torch::Tensor final_norm(const torch::Tensor& x) const;

  LlamaSizes sizes;
  torch::Tensor embed_tokens;
  std::vector<std::shared_ptr<DecoderLayer>> layers;
  torch::Tensor norm;
  torch::Tensor lm_head;
};

/// [rows, columns] in float64, scaled so that a product with it keeps a vector's size.
torch::Tensor random_matrix(int64_t rows, int64_t columns, torch::Generator& random);

}  // namespace xray::detail
