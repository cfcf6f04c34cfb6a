#include "token_xray/presets.hpp"

#include "intended/policy_gradient_parts.hpp"
#include "intended/rows.hpp"

namespace xray::intended {
namespace {

using detail::named;
using Count = Normaliser::Count;
using Estimator = KlTerm::Estimator;
using Kind = Surrogate::Kind;
using Level = Surrogate::Level;
using Scale = Advantage::Scale;
using Scope = Normaliser::Scope;

PolicyGradient checked(PolicyGradient objective) {
  detail::require_objective(objective);
  return objective;
}

Surrogate trl_surrogate(const TrlGrpo& config, Kind kind) {
  Surrogate surrogate{.kind = kind,
                      .level = named<Level>(
                          "trl_grpo", "importance_sampling_level", config.importance_sampling_level,
                          {{"token", Level::token}, {"sequence", Level::sequence_mean}}),
                      .low = 1 - config.epsilon,
                      .high = 1 + config.epsilon_high.value_or(config.epsilon),
                      .delta = config.delta.value_or(INFINITY),
                      .tau = {config.sapo_temperature_pos, config.sapo_temperature_neg},
                      .k = {config.vespo_k_pos, config.vespo_k_neg},
                      .lambda = {config.vespo_lambda_pos, config.vespo_lambda_neg}};
  if (kind == Kind::gamma) surrogate.level = Level::sequence_product;
  if (kind == Kind::clamped) {
    surrogate.low = 0;
    surrogate.high =
        config.epsilon_high.value_or(config.version == TrlVersion::v1_9 ? config.epsilon : 5);
  }
  return surrogate;
}

Estimator verl_estimator(std::string_view name) {
  const bool straight_through = name.ends_with('+');
  const auto estimator =
      named<Estimator>("verl", "kl_loss_type", name.substr(0, name.size() - straight_through),
                       {{"k1", Estimator::k1},
                        {"kl", Estimator::k1},
                        {"k2", Estimator::k2},
                        {"mse", Estimator::k2},
                        {"k3", Estimator::k3},
                        {"low_var_kl", Estimator::k3},
                        {"abs", Estimator::abs}});
  return straight_through ? Estimator::k2 : estimator;
}

}  // namespace

PolicyGradient trl_grpo(const TrlGrpo& config) {
  const bool early = config.version == TrlVersion::v1_9;
  const Normaliser generated{.scope = early ? Scope::generation : Scope::generation_share};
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
                           .surrogate = trl_surrogate(config, kind),
                           .normaliser = normaliser,
                           .kl = {.beta = config.beta},
                           .mask_truncated = config.mask_truncated_completions};

  const bool by_sequence = config.importance_sampling_level == "sequence";
  if (by_sequence) {
    objective.name = config.loss_type == "grpo" ? "GSPO" : "sequence-level " + config.loss_type;
  }
  if (config.use_bias_correction_kl.value_or(!early)) {
    objective.kl.estimator =
        early && by_sequence ? Estimator::k3_times_row_ratio : Estimator::k3_times_ratio;
  }
  if (config.loss_type == "dr_grpo") {
    require(config.max_completion_length.value_or(0) >= 1,
            "trl_grpo: dr_grpo divides by the maximum length of a completion. Set "
            "max_completion_length to 1 or more.");
    objective.normaliser.factor = *config.max_completion_length;
  }
  require(!(early && config.loss_type == "luspo") || (by_sequence && config.beta == 0),
          "trl_grpo: luspo in TRL 1.9 trains on padding unless importance_sampling_level is "
          "\"sequence\" and beta is 0. Set both.");
  return checked(objective);
}

PolicyGradient trl_rloo(const TrlRloo& config) {
  return checked(
      {.name = "RLOO",
       .advantage = {.baseline = Advantage::Baseline::leave_one_out,
                     .scale = config.normalize_advantages ? Scale::advantages : Scale::none},
       .surrogate = {.level = Level::sequence_product,
                     .low = 1 - config.epsilon,
                     .high = 1 + config.epsilon_high.value_or(config.epsilon)},
       .normaliser = {.count = Count::rows},
       .kl = {.beta = config.beta, .estimator = Estimator::in_reward},
       .mask_truncated = config.mask_truncated_completions});
}

PolicyGradient verl(const Verl& config) {
  const Normaliser sequence_mean{.count = Count::rows_times_length, .epsilon = 1e-8};
  auto aggregation = named<Normaliser>("verl", "loss_agg_mode", config.loss_agg_mode,
                                       {{"token-mean", {}},
                                        {"token-sum", {.count = Count::one}},
                                        {"seq-mean-token-sum", {.count = Count::rows}},
                                        {"seq-mean-token-mean", sequence_mean},
                                        {"seq-mean-token-sum-norm", {.count = Count::rows}}});
  if (config.loss_agg_mode == "seq-mean-token-sum-norm") {
    require(config.loss_scale_factor.has_value(),
            "verl: seq-mean-token-sum-norm divides by a fixed length. Set loss_scale_factor; "
            "verl's default is the padded width of the responses.");
    aggregation.factor = *config.loss_scale_factor;
  }

  const double low = 1 - config.clip_ratio_low;
  const double high = 1 + config.clip_ratio_high;
  // gspo passes no gradient once the log-ratio is above 10.
  const auto surrogate = named<Surrogate>(
      "verl", "loss_mode", config.loss_mode,
      {{"vanilla", {.low = low, .high = high, .delta = config.clip_ratio_c}},
       {"gspo", {.level = Level::sequence_mean, .low = low, .high = high, .delta = std::exp(10)}},
       {"sapo", {.kind = Kind::soft_gate, .tau = {config.tau_pos, config.tau_neg}}},
       {"cispo", {.kind = Kind::clamped, .low = low, .high = high}},
       {"gpg", {.kind = Kind::constant}}});
  auto advantage = named<Advantage>(
      "verl", "adv_estimator", config.adv_estimator,
      {{"grpo", {.scale = config.norm_adv_by_std_in_grpo ? Scale::group : Scale::none}},
       {"rloo", {.baseline = Advantage::Baseline::leave_one_out, .scale = Scale::none}}});
  advantage.epsilon = 1e-6;
  advantage.groups_of_one = true;

  PolicyGradient objective{
      .name = text("verl's ", config.loss_mode, " with ", config.loss_agg_mode),
      .advantage = advantage,
      .surrogate = surrogate,
      .normaliser = aggregation,
      .kl = {.beta = config.kl_loss_coef,
             .estimator = verl_estimator(config.kl_loss_type),
             .limit = 10}};
  if (config.loss_mode == "gspo" || config.loss_mode == "sapo") {
    objective.name = "verl's " + config.loss_mode;
    objective.normaliser = sequence_mean;
    objective.kl.normaliser = aggregation;
  }
  return checked(objective);
}

}  // namespace xray::intended
