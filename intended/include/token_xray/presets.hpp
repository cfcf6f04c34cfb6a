// The policy gradients of TRL and verl, from settings with those libraries' names and defaults.
// An unknown name throws std::invalid_argument, which lists the known ones.
#pragma once

#include <optional>
#include <string>

#include "token_xray/policy_gradient.hpp"
#include "token_xray/trl_version.hpp"

namespace xray::intended {

struct TrlGrpo {
  /// grpo, bnpo, dapo, dr_grpo, cispo, sapo, vespo or luspo.
  std::string loss_type = "dapo";
  /// group, batch or none.
  std::string scale_rewards = "group";
  /// token or sequence. GSPO is grpo at the sequence level.
  std::string importance_sampling_level = "token";
  double epsilon = 0.2;
  /// Default: epsilon. For cispo it is the cap itself, which is 5 by default in TRL 1.20.
  std::optional<double> epsilon_high{};
  std::optional<double> delta{};
  double beta = 0;
  /// Default: off in TRL 1.9, on in 1.20.
  std::optional<bool> use_bias_correction_kl{};
  /// dr_grpo needs it.
  std::optional<int> max_completion_length{};
  bool mask_truncated_completions = false;
  double sapo_temperature_pos = 1;
  double sapo_temperature_neg = 1.05;
  double vespo_k_pos = 2;
  double vespo_lambda_pos = 3;
  double vespo_k_neg = 3;
  double vespo_lambda_neg = 2;
  TrlVersion version = TrlVersion::v1_20;
};

struct TrlRloo {
  double epsilon = 0.2;
  std::optional<double> epsilon_high{};
  double beta = 0.05;
  bool normalize_advantages = false;
  bool mask_truncated_completions = false;
};

struct Verl {
  /// vanilla, gspo, sapo, cispo or gpg.
  std::string loss_mode = "vanilla";
  /// token-mean, token-sum, seq-mean-token-sum, seq-mean-token-mean or seq-mean-token-sum-norm.
  std::string loss_agg_mode = "token-mean";
  /// seq-mean-token-sum-norm needs it; verl's default is the padded width of the responses.
  std::optional<double> loss_scale_factor{};
  /// grpo or rloo.
  std::string adv_estimator = "grpo";
  bool norm_adv_by_std_in_grpo = true;
  double clip_ratio_low = 0.2;
  double clip_ratio_high = 0.2;
  double clip_ratio_c = 3;
  /// 0 stands for use_kl_loss = false.
  double kl_loss_coef = 0;
  /// k1 (kl), k2 (mse), k3 (low_var_kl) or abs, each also with a closing +.
  std::string kl_loss_type = "low_var_kl";
  double tau_pos = 1;
  double tau_neg = 1.05;
};

PolicyGradient trl_grpo(const TrlGrpo& config = {});
PolicyGradient trl_rloo(const TrlRloo& config = {});
PolicyGradient verl(const Verl& config = {});

}  // namespace xray::intended
