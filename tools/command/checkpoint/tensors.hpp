// The weights of a probe checkpoint. It has the logits of xray/tracing/probe_weights.hpp in other
// columns, because here nothing can be frozen and only the saved weights come back.
//
// Each column that is read starts at zero, so its saved value is its move, whatever the weight
// decay. The columns of the hidden state are:
//
//   coarse    V  a quarter of the logit gradient: large enough for float16 under SGD
//   fine      V  a copy so small that Adam's first step does not saturate
//   carriers  7  as in the core
//   clocks    7  the head's are zero, so the embedding's get no gradient until the head has moved
//   types     4  a sink's column again, through head entries that half-precision types round to 1
//   ballast      the last sixteenth, which fixes the root mean square
//
// A logit is carrier · gain · head / root mean square. All three factors are large, so that their
// gradients are small and clipping at a norm of 1 stays idle.
#pragma once

#include <span>
#include <string_view>

#include "tools/command/checkpoint/plan.hpp"
#include "tools/command/checkpoint/safetensors.hpp"

namespace xray::checkpoint {

inline constexpr double kCoarseShare = 0.25;
inline constexpr int kHeadSize = 8;
inline constexpr std::string_view kEmbeddingName = "embed_tokens.weight";
inline constexpr std::string_view kHeadName = "lm_head.weight";

/// Where each group of columns begins. The coarse ones begin at 0.
struct Columns {
  explicit Columns(int vocab);

  int fine;
  int carriers;
  int clocks;
  /// Two columns beside the coarse ones, then two beside the fine ones. The first of each two
  /// equals the first sink's column in bfloat16 only, the second in float16 too.
  int types;
  int hidden;
  int ballast;
};

/// All tensors of a one-layer LlamaForCausalLM, by their names in transformers.
Tensors planted_tensors(const Plan& plan);

/// Whether the embedding bears the plan's fingerprint. It is then erased from the read columns.
bool take_fingerprint(const Plan& plan, Tensor& embedding);

/// The squared norms of the gradients that a summed logit gradient, [V, V], gives.
struct SquaredNorms {
  double embedding = 0;
  double gain = 0;
  double head = 0;
};
SquaredNorms squared_norms(const Plan& plan, std::span<const double> summed);

}  // namespace xray::checkpoint
