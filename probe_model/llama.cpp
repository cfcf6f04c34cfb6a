#include "probe_model/llama.hpp"

#include <torch/torch.h>

#include <cmath>

namespace xray::detail {
namespace {

torch::Tensor rms_norm(const torch::Tensor& x, const torch::Tensor& gain, double epsilon) {
  const torch::Tensor wide = x.to(torch::promote_types(x.scalar_type(), torch::kFloat32));
  return gain * (wide * torch::rsqrt(wide.square().mean(-1, true) + epsilon)).to(x.scalar_type());
}

/// x: [rows, heads, length, kHeadSize]
torch::Tensor rotate(const torch::Tensor& x, const torch::Tensor& angles) {
  const auto halves = x.chunk(2, -1);
  return x * angles.cos().to(x.scalar_type()) +
         torch::cat({-halves[1], halves[0]}, -1) * angles.sin().to(x.scalar_type());
}

}  // namespace

torch::Tensor random_matrix(int64_t rows, int64_t columns, torch::Generator& random) {
  return torch::randn({rows, columns}, random, torch::kFloat64) / std::sqrt(columns);
}

DecoderLayer::DecoderLayer(const LlamaSizes& sizes, torch::Generator& random)
    : norm_epsilon_(sizes.norm_epsilon) {
  const auto matrix = [&](const char* name, int64_t rows, int64_t columns) {
    return register_parameter(name, random_matrix(rows, columns, random));
  };
  const int64_t inner = sizes.heads * kHeadSize;
  attention_norm = register_parameter("attention_norm", torch::ones(sizes.hidden, torch::kFloat64));
  q_proj = matrix("q_proj", inner, sizes.hidden);
  k_proj = matrix("k_proj", inner, sizes.hidden);
  v_proj = matrix("v_proj", inner, sizes.hidden);
  o_proj = matrix("o_proj", sizes.hidden, inner);
  mlp_norm = register_parameter("mlp_norm", torch::ones(sizes.hidden, torch::kFloat64));
  gate_proj = matrix("gate_proj", sizes.intermediate, sizes.hidden);
  up_proj = matrix("up_proj", sizes.intermediate, sizes.hidden);
  down_proj = matrix("down_proj", sizes.hidden, sizes.intermediate);
}

torch::Tensor DecoderLayer::forward(torch::Tensor x, const torch::Tensor& angles,
                                    const torch::Tensor& mask) {
  torch::Tensor normed = rms_norm(x, attention_norm, norm_epsilon_);
  const auto heads = [&](const torch::Tensor& projection) {
    return torch::linear(normed, projection).unflatten(-1, {-1, kHeadSize}).transpose(1, 2);
  };
  const torch::Tensor query = rotate(heads(q_proj), angles);
  const torch::Tensor key = rotate(heads(k_proj), angles);
  std::optional<torch::Tensor> rule;
  if (mask.defined()) rule = mask.is_floating_point() ? mask.to(query.scalar_type()) : mask;
  const torch::Tensor attended =
      torch::scaled_dot_product_attention(query, key, heads(v_proj), rule, 0.0, !mask.defined());
  x = x + torch::linear(attended.transpose(1, 2).flatten(2), o_proj);

  normed = rms_norm(x, mlp_norm, norm_epsilon_);
  const torch::Tensor gate = torch::silu(torch::linear(normed, gate_proj));
  return x + torch::linear(gate * torch::linear(normed, up_proj), down_proj);
}

Llama::Llama(const LlamaSizes& sizes, const torch::Tensor& embedding, const torch::Tensor& head,
             torch::Generator& random)
    : sizes(sizes) {
  embed_tokens = register_parameter("embed_tokens", embedding);
  for (int64_t i = 0; i < sizes.layers; ++i) {
    layers.push_back(register_module("layer" + std::to_string(i),
                                     std::make_shared<DecoderLayer>(sizes, random)));
  }
  norm = register_parameter("norm", torch::ones(sizes.hidden, torch::kFloat64));
  lm_head = register_parameter("lm_head", head);
}

torch::Tensor Llama::run_layers(torch::Tensor x, const torch::Tensor& positions,
                                const torch::Tensor& mask) {
  const auto options = x.options().dtype(torch::promote_types(x.scalar_type(), torch::kFloat32));
  const torch::Tensor rates =
      torch::pow(10000.0, torch::arange(0, kHeadSize, 2, options) / -kHeadSize);
  const torch::Tensor angles = (positions.unsqueeze(-1) * rates.repeat(2)).unsqueeze(1);
  for (const auto& layer : layers) x = layer->forward(x, angles, mask);
  return x;
}

torch::Tensor Llama::final_norm(const torch::Tensor& x) const {
  return rms_norm(x, norm, sizes.norm_epsilon);
}

}  // namespace xray::detail
