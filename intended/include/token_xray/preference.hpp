// Closed forms of the preference objectives.
//
//   a, b    Σ(log p - reference log p) over the chosen and over the rejected completion
//   nc, nr  their lengths;  x = β · (a - b);  ε  the label smoothing;  P  pairs
//
// Rows 2p and 2p + 1 are the chosen and the rejected completion of pair p. Bad input throws
// std::invalid_argument.
#pragma once

#include <string>
#include <vector>

#include "token_xray/intended.hpp"
#include "token_xray/release.hpp"

namespace xray::intended {

/// The names and defaults are those of TRL's DPOConfig.
struct Preference {
  /// The losses to add up. TRL's: sigmoid, robust, hinge, ipo, sigmoid_norm, exo_pair, nca_pair,
  /// bco_pair, sppo_hard, apo_zero, apo_down, discopop, udpo, aot, aot_unpaired and sft. Also
  /// conservative, which is sigmoid with label smoothing, and, without a reference, simpo, cpo and
  /// orpo. TRL's CPOTrainer adds sft to simpo and cpo, with the weight cpo_alpha.
  std::vector<std::string> loss_type{"sigmoid"};
  std::vector<double> loss_weights{};  ///< empty: 1 each
  double beta = 0.1;
  double label_smoothing = 0;
  /// Scales the tokens that lie past the end of the pair's shorter completion.
  double ld_alpha = 1;
  /// reverse_kl, forward_kl, js_divergence or alpha_divergence.
  std::string f_divergence_type = "reverse_kl";
  double f_alpha_divergence_coef = 0.5;
  double discopop_tau = 0.05;
  double simpo_gamma = 0.5;
  /// WPO's weighting has no closed form here, and is refused.
  bool use_weighting = false;
  /// The release of TRL. See release.hpp.
  std::string version{};
};

struct Pairs {
  /// One log-probability per completion token.
  Weights log_probs{};
  Weights reference_log_probs{};
  /// Per pair, the prompt's targets: its length less one. Only orpo trains them.
  std::vector<int> prompt_targets{};
};

/// The weights of a step that averages within each micro-batch of `split`, which lists pairs, and
/// then over those; by default, all pairs at once. With orpo, a chosen row starts with the weights
/// of its prompt. A pair on the hinge and a tie in aot's sorting have no derivative and are
/// refused.
Weights preference(const Preference& objective, const Pairs& pairs, const Split& split = {});

/// KTO, on unpaired rows. With a baseline of 0 it is TRL's apo_zero_unpaired.
struct Kto {
  double beta = 0.1;
  double desirable_weight = 1;
  double undesirable_weight = 1;
  /// z, the estimate of the KL divergence, which is held constant.
  double baseline = 0;
};

/// w = ±λ · β · σ'(β · (a - z)) / B, with M · B_m for B under a split.
Weights kto(const Kto& objective, const Weights& log_probs, const Weights& reference_log_probs,
            const std::vector<bool>& desirable, const Split& split = {});

}  // namespace xray::intended
