// The loss of one token, and its gradient on the planted logits.
#pragma once

#include <string_view>
#include <vector>

#include "token_xray/intended.hpp"
#include "xray/tracing/probe_weights.hpp"

namespace xray::detail {

/// With y = soft_cap · tanh(z / soft_cap) / temperature, the loss is
/// cross_entropy(y, target, label_smoothing) + z_loss · logsumexp(y)².
struct TokenLoss {
  double temperature = 1;
  double soft_cap = 0;  ///< 0: none
  double label_smoothing = 0;
  double z_loss = 0;
  /// For a model that transforms its logits itself, both [kCarriers, V]: the logits that it returns
  /// and their slope in the planted ones. Empty: the planted logits, with slope 1.
  std::vector<double> model_logits;
  std::vector<double> model_slope;
};

/// Refuses values that are no loss, naming `operation`.
void require_loss(std::string_view operation, const TokenLoss& loss);

/// What all input ids with one carrier predict. A token of weight w and target b adds
/// w · slope · (softmax - (1 - label_smoothing) · onehot(b)) to its input's logit gradient.
struct Prediction {
  std::vector<double> p;        ///< [V] softmax(y)
  std::vector<double> slope;    ///< [V] dy/dz
  std::vector<double> softmax;  ///< [V] (1 + 2 · z_loss · log_z) · p - label_smoothing / V
  double log_z = 0;
  double entropy = 0;
};

/// One prediction per carrier.
std::vector<Prediction> predictions(const ProbeWeights& planted, const TokenLoss& loss);

/// log p(target) of every target, one row per sequence.
Weights target_log_probabilities(const Batch& batch, const ProbeWeights& planted,
                                 const TokenLoss& loss = {});

}  // namespace xray::detail
