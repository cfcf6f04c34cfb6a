// The policy gradients of TRL and verl, from settings with those libraries' names and defaults.
// An unknown name throws std::invalid_argument, which lists the known ones. So does a setting whose
// effect has no closed form here. release.hpp explains `version`.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "token_xray/policy_gradient.hpp"

namespace xray::intended {

struct TrlGrpo {
  /// grpo, bnpo, dapo, dr_grpo, cispo, sapo, vespo or luspo.
  std::string loss_type = "dapo";
  /// group, batch or none.
  std::string scale_rewards = "group";
  /// token or sequence. GSPO is grpo at the sequence level.
  std::string importance_sampling_level = "token";
  double epsilon = 0.2;
  /// Default: epsilon. For cispo it is the cap itself, which is 5 by default from TRL 1.20.
  std::optional<double> epsilon_high{};
  std::optional<double> delta{};
  double beta = 0;
  /// Default: on from TRL 1.10.
  std::optional<bool> use_bias_correction_kl{};
  /// dr_grpo divides by it. Default: 512 from TRL 1.10, and 256 before.
  std::optional<int> max_completion_length{};
  bool mask_truncated_completions = false;
  double sapo_temperature_pos = 1;
  double sapo_temperature_neg = 1.05;
  double vespo_k_pos = 2;
  double vespo_lambda_pos = 3;
  double vespo_k_neg = 3;
  double vespo_lambda_neg = 2;
  /// At most one, since a row has one reward.
  std::vector<double> reward_weights{};

  // These are refused once they take effect.
  std::string multi_objective_aggregation = "sum_then_normalize";
  double top_entropy_quantile = 1;
  std::optional<double> off_policy_mask_threshold{};
  double entropy_coef = 0;
  bool use_adaptive_entropy = false;
  bool use_vllm = false;
  bool vllm_importance_sampling_correction = true;

  std::string version{};
  /// Whether to follow the release also where it gets its divisor or its padding mask wrong.
  bool known_faults = true;
};

struct TrlRloo {
  double epsilon = 0.2;
  std::optional<double> epsilon_high{};
  double beta = 0.05;
  bool normalize_advantages = false;
  bool mask_truncated_completions = false;
  /// At most one, since a row has one reward.
  std::vector<double> reward_weights{};
  /// The lowest and the highest reward. Empty: no clipping.
  std::vector<double> reward_clip_range{};
  std::string version{};
};

struct Verl {
  struct KlControl {
    /// Only fixed has a closed form.
    std::string type = "fixed";
    double kl_coef = 0.001;
  };
  /// Each of these is refused once it is set.
  struct RolloutCorrection {
    std::optional<std::string> rollout_is{};
    std::optional<std::string> rollout_rs{};
    bool bypass_mode = false;
  };

  /// vanilla, gspo, sapo, cispo or gpg.
  std::string loss_mode = "vanilla";
  /// token-mean, token-sum, seq-mean-token-sum, seq-mean-token-mean or seq-mean-token-sum-norm.
  std::string loss_agg_mode = "token-mean";
  /// seq-mean-token-sum-norm needs it; verl's default is the padded width of the responses.
  std::optional<double> loss_scale_factor{};
  /// grpo, grpo_vectorized, rloo or rloo_vectorized. verl's own default, gae, needs a critic.
  std::string adv_estimator = "grpo";
  bool norm_adv_by_std_in_grpo = true;
  /// As in verl, it acts only on a side whose own ratio is set to std::nullopt.
  double clip_ratio = 0.2;
  std::optional<double> clip_ratio_low = 0.2;
  std::optional<double> clip_ratio_high = 0.2;
  double clip_ratio_c = 3;
  /// Default: whether kl_loss_coef is given.
  std::optional<bool> use_kl_loss{};
  /// Default: 0.001.
  std::optional<double> kl_loss_coef{};
  /// k1 (kl), k2 (mse), k3 (low_var_kl) or abs, each also with a closing +.
  std::string kl_loss_type = "low_var_kl";
  double tau_pos = 1;
  double tau_neg = 1.05;
  bool use_kl_in_reward = false;
  /// Only kl (k1) has a closed form.
  std::string kl_penalty = "kl";
  KlControl kl_ctrl{};

  // These are refused once they take effect.
  double entropy_coeff = 0;
  bool use_pf_ppo = false;
  RolloutCorrection rollout_correction{};

  std::string version{};
};

PolicyGradient trl_grpo(const TrlGrpo& config = {});
PolicyGradient trl_rloo(const TrlRloo& config = {});
PolicyGradient verl(const Verl& config = {});

}  // namespace xray::intended
