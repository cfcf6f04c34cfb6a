#include <algorithm>

#include "intended/library_release.hpp"
#include "intended/policy_gradient_parts.hpp"
#include "intended/rows.hpp"
#include "token_xray/presets.hpp"

namespace xray::intended {
namespace {

using detail::named;
using detail::Release;
using detail::require_off;
using Count = Normaliser::Count;
using Estimator = KlTerm::Estimator;
using Kind = Surrogate::Kind;
using Level = Surrogate::Level;
using Scale = Advantage::Scale;
using Scope = Normaliser::Scope;

Rewards trl_rewards(std::string_view operation, const std::vector<double>& weights,
                    const Release& release) {
  require(weights.size() <= 1, operation, ": reward_weights has ", weights.size(),
          " entries, but a row has one reward. Leave it out, and let the step take that reward as "
          "the weighted sum.");
  return {.factor = weights.empty() ? 1 : weights[0], .missing = release.before("1.6.0") ? 0 : NAN};
}

void require_modelled(const TrlGrpo& config) {
  const bool joined_late =
      named<bool>("trl_grpo", "multi_objective_aggregation", config.multi_objective_aggregation,
                  {{"sum_then_normalize", false}, {"normalize_then_sum", true}});
  require_off("trl_grpo", "multi_objective_aggregation", joined_late,
              "normalize_then_sum, which needs each reward function's scores");
  require_off("trl_grpo", "top_entropy_quantile", config.top_entropy_quantile != 1,
              "the mask of low-entropy tokens");
  require_off("trl_grpo", "off_policy_mask_threshold", config.off_policy_mask_threshold.has_value(),
              "the mask of off-policy completions");
  require_off("trl_grpo", "entropy_coef", config.entropy_coef != 0, "the entropy bonus");
  require_off("trl_grpo", "use_adaptive_entropy", config.use_adaptive_entropy, "the entropy bonus");
  require_off("trl_grpo", "vllm_importance_sampling_correction",
              config.use_vllm && config.vllm_importance_sampling_correction,
              "the ratio to vLLM's own log-probabilities");
}

Surrogate trl_surrogate(const TrlGrpo& config, Kind kind, const Release& release, Source& source) {
  Surrogate surrogate =
      detail::clipped_at("trl_grpo", config.epsilon, config.epsilon_high.value_or(config.epsilon));
  surrogate.kind = kind;
  surrogate.level =
      named<Level>("trl_grpo", "importance_sampling_level", config.importance_sampling_level,
                   {{"token", Level::token}, {"sequence", Level::sequence_mean}});
  if (kind == Kind::clipped && config.delta) {
    // TRL caps the unclipped ratio at delta. Below the upper edge, that stops a positive advantage
    // early, while a negative one goes on through the clipped ratio.
    detail::require_positive("trl_grpo", "delta", std::min(*config.delta, 1.0));
    surrogate.delta = std::max(*config.delta, surrogate.high);
    surrogate.high = std::min(*config.delta, surrogate.high);
  }
  if (kind == Kind::soft_gate) {
    surrogate.tau = {config.sapo_temperature_pos, config.sapo_temperature_neg};
  }
  if (kind == Kind::gamma) {
    surrogate.level = Level::sequence_product;
    surrogate.k = {config.vespo_k_pos, config.vespo_k_neg};
    surrogate.lambda = {std::max(config.vespo_lambda_pos, 1e-4),
                        std::max(config.vespo_lambda_neg, 1e-4)};
  }
  if (kind == Kind::clamped) {
    const bool capped_at_epsilon = !config.epsilon_high && release.before("1.20.0");
    surrogate.low = 0;
    surrogate.high = capped_at_epsilon ? config.epsilon : config.epsilon_high.value_or(5);
    if (capped_at_epsilon) {
      source.notes.push_back(text("Before TRL 1.20.0, cispo's default cap is epsilon, here ",
                                  config.epsilon,
                                  ", and not 5. Set epsilon_high to choose the cap."));
    }
  }
  return surrogate;
}

/// The divisor of dapo, cispo and vespo.
Normaliser generated_tokens(const TrlGrpo& config, const Release& release) {
  const bool whole_batch = config.known_faults && release.before("1.9.1");
  return {.scope = whole_batch ? Scope::generation : Scope::generation_share,
          .counts_truncated =
              config.known_faults && config.mask_truncated_completions && release.before("1.9.0")};
}

PolicyGradient grpo_of_release(const TrlGrpo& config) {
  const auto release = Release::of_trl(config.version);
  require_modelled(config);
  const Normaliser generated = generated_tokens(config, release);
  const auto [kind, normaliser] = named<std::pair<Kind, Normaliser>>(
      "trl_grpo", "loss_type", config.loss_type,
      {{"grpo", {Kind::clipped, {.count = Count::rows_times_length}}},
       {"bnpo", {Kind::clipped, {.scope = Scope::microbatch}}},
       {"dapo", {Kind::clipped, generated}},
       {"dr_grpo", {Kind::clipped, {.count = Count::rows}}},
       {"cispo", {Kind::clamped, generated}},
       {"sapo", {Kind::soft_gate, {.count = Count::rows_times_length}}},
       {"vespo", {Kind::gamma, generated}},
       {"luspo", {Kind::clipped, {.count = Count::rows}}}});
  const auto scale =
      named<Scale>("trl_grpo", "scale_rewards", config.scale_rewards,
                   {{"group", Scale::group}, {"batch", Scale::batch}, {"none", Scale::none}});
  PolicyGradient objective{.name = config.loss_type,
                           .advantage = {.scale = scale},
                           .normaliser = normaliser,
                           .kl = {.beta = config.beta},
                           .mask_truncated = config.mask_truncated_completions,
                           .rewards = trl_rewards("trl_grpo", config.reward_weights, release),
                           .source = release.source()};
  objective.surrogate = trl_surrogate(config, kind, release, objective.source);
  if (normaliser.counts_truncated) {
    objective.source.notes.emplace_back(
        "Before TRL 1.9.0, the divisor also counts the tokens of masked completions.");
  }

  const bool by_sequence = config.importance_sampling_level == "sequence";
  if (by_sequence) {
    objective.name = config.loss_type == "grpo" ? "GSPO" : "sequence-level " + config.loss_type;
  }
  if (config.use_bias_correction_kl.value_or(!release.before("1.10.0"))) {
    objective.kl.estimator = by_sequence && release.before("1.20.0") ? Estimator::k3_times_row_ratio
                                                                     : Estimator::k3_times_ratio;
  }
  if (config.loss_type == "dr_grpo") {
    objective.normaliser.factor =
        config.max_completion_length.value_or(release.before("1.10.0") ? 256 : 512);
    require(objective.normaliser.factor >= 1,
            "trl_grpo: dr_grpo divides by the maximum length of a completion. Set "
            "max_completion_length to 1 or more.");
  }
  const bool trains_padding =
      config.loss_type == "luspo" && release.before("1.10.0") && !(by_sequence && config.beta == 0);
  require(!(trains_padding && config.known_faults),
          "trl_grpo: luspo before TRL 1.10.0 trains on padding unless importance_sampling_level is "
          "\"sequence\" and beta is 0. Set both.");
  detail::require_objective(objective);
  return objective;
}

}  // namespace

PolicyGradient trl_grpo(const TrlGrpo& config) {
  TrlGrpo as_released = config;
  as_released.known_faults = true;
  return detail::with_other_releases(grpo_of_release(config), grpo_of_release, as_released,
                                     {"1.20.0", "1.17.1", "1.9.2", "1.9.0", "1.8.0", "1.5.1"});
}

PolicyGradient trl_rloo(const TrlRloo& config) {
  const auto release = Release::of_trl(config.version);
  PolicyGradient objective{
      .name = "RLOO",
      .advantage = {.baseline = Advantage::Baseline::leave_one_out,
                    .scale = config.normalize_advantages ? Scale::advantages : Scale::none},
      .surrogate = detail::clipped_at("trl_rloo", config.epsilon,
                                      config.epsilon_high.value_or(config.epsilon)),
      .normaliser = {.count = Count::rows},
      .kl = {.beta = config.beta, .estimator = Estimator::in_reward},
      .mask_truncated = config.mask_truncated_completions,
      .rewards = trl_rewards("trl_rloo", config.reward_weights, release),
      .source = release.source()};
  objective.surrogate.level = Level::sequence_product;
  if (const auto& range = config.reward_clip_range; !range.empty()) {
    require(range.size() == 2 && range[0] <= range[1],
            "trl_rloo: reward_clip_range must be two numbers, the lower one first.");
    objective.rewards.low = range[0];
    objective.rewards.high = range[1];
  }
  detail::require_objective(objective);
  return objective;
}

}  // namespace xray::intended
