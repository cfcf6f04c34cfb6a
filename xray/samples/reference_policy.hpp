// A reference or an old policy: the probe's planted values with other logits.
#pragma once

#include <vector>

#include "xray/tracing/token_loss.hpp"

namespace xray::detail {

/// The log-ratios that a planted reference or old policy should produce.
struct LogRatioGoal {
  /// Per completion token, log p of the policy less log p of the other one.
  Weights log_ratios;
  /// Whether a row's sum matters more than its tokens.
  bool keeps_totals = false;
};

/// Meets the goal only approximately, because tokens with the same hidden state and target share a
/// logit, and each logit is rounded to `type`. The result is for the plain LLaMA, whatever the
/// policy's model.
ProbeWeights reference_policy(const Batch& batch, const ProbeWeights& policy, const TokenLoss& loss,
                              const LogRatioGoal& goal, Precision type);

/// log p of the last lengths[i] tokens of each sequence.
Weights completion_log_probs(const Batch& batch, const ProbeWeights& planted, const TokenLoss& loss,
                             const std::vector<int>& lengths);

}  // namespace xray::detail
