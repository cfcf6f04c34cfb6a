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
using Scale = Advantage::Scale;

constexpr Normaliser kSequenceMean{.count = Count::rows_times_length, .epsilon = 1e-8};

Normaliser aggregation_of(const Verl& config, const Release& release, Source& source) {
  auto aggregation = named<Normaliser>("verl", "loss_agg_mode", config.loss_agg_mode,
                                       {{"token-mean", {}},
                                        {"token-sum", {.count = Count::one}},
                                        {"seq-mean-token-sum", {.count = Count::rows}},
                                        {"seq-mean-token-mean", kSequenceMean},
                                        {"seq-mean-token-sum-norm", {.count = Count::rows}}});
  if (config.loss_agg_mode != "seq-mean-token-sum-norm") return aggregation;
  require(config.loss_scale_factor.has_value(),
          "verl: seq-mean-token-sum-norm divides by a fixed length. Set loss_scale_factor; "
          "verl's default is the padded width of the responses.");
  if (release.before("0.7.1")) {
    aggregation = {.count = Count::one, .scope = Normaliser::Scope::rank};
    source.notes.emplace_back(
        "Before verl 0.7.1, seq-mean-token-sum-norm does not divide by the number of rows.");
  }
  aggregation.factor = config.loss_scale_factor.value_or(1);
  return aggregation;
}

Surrogate surrogate_of(const Verl& config, Source& source) {
  const double below = config.clip_ratio_low.value_or(config.clip_ratio);
  const double above = config.clip_ratio_high.value_or(config.clip_ratio);
  if (config.clip_ratio != Verl{}.clip_ratio && config.clip_ratio != below &&
      config.clip_ratio != above) {
    source.notes.push_back(text("In verl, clip_ratio = ", config.clip_ratio,
                                " has no effect: it stands in only for a clip_ratio_low or "
                                "clip_ratio_high that is null, and they are ",
                                below, " and ", above, "."));
  }
  require(config.loss_mode != "vanilla" || config.clip_ratio_c > 1,
          "verl: clip_ratio_c must be above 1, but is ", config.clip_ratio_c, ".");
  const Surrogate range = detail::clipped_at("verl", below, above);
  // gspo passes no gradient once the log-ratio is above 10.
  return named<Surrogate>(
      "verl", "loss_mode", config.loss_mode,
      {{"vanilla", {.low = range.low, .high = range.high, .delta = config.clip_ratio_c}},
       {"gspo",
        {.level = Surrogate::Level::sequence_mean,
         .low = range.low,
         .high = range.high,
         .delta = std::exp(10)}},
       {"sapo", {.kind = Kind::soft_gate, .tau = {config.tau_pos, config.tau_neg}}},
       {"cispo", {.kind = Kind::clamped, .low = range.low, .high = range.high}},
       {"gpg", {.kind = Kind::constant}}});
}

Advantage advantage_of(const Verl& config, const Release& release) {
  // verl does not hand norm_adv_by_std_in_grpo to grpo_vectorized, which therefore always scales.
  const Advantage scaled{.epsilon = 1e-6, .groups_of_one = true};
  const Advantage unscaled{.scale = Scale::none, .epsilon = 1e-6, .groups_of_one = true};
  const auto leave_one_out = [](bool groups_of_one) {
    return Advantage{Advantage::Baseline::leave_one_out, Scale::none, 1e-6, true, groups_of_one};
  };
  require(config.adv_estimator != "grpo_vectorized" || !release.before("0.8.0"),
          "verl: before 0.8.0, the adv_estimator grpo_vectorized puts a floor under the rewards' "
          "variance, for which there is no closed form. Use grpo.");
  return named<Advantage>("verl", "adv_estimator", config.adv_estimator,
                          {{"grpo", config.norm_adv_by_std_in_grpo ? scaled : unscaled},
                           {"grpo_vectorized", scaled},
                           {"rloo", leave_one_out(true)},
                           {"rloo_vectorized", leave_one_out(false)}});
}

Estimator estimator_of(std::string_view setting, std::string_view name) {
  const bool straight_through = name.ends_with('+');
  const auto estimator =
      named<Estimator>("verl", setting, name.substr(0, name.size() - straight_through),
                       {{"k1", Estimator::k1},
                        {"kl", Estimator::k1},
                        {"k2", Estimator::k2},
                        {"mse", Estimator::k2},
                        {"k3", Estimator::k3},
                        {"low_var_kl", Estimator::k3},
                        {"abs", Estimator::abs}});
  return straight_through ? Estimator::k2 : estimator;
}

KlTerm kl_of(const Verl& config) {
  const bool in_loss = config.use_kl_loss.value_or(config.kl_loss_coef.has_value());
  const KlTerm loss{.beta = in_loss ? config.kl_loss_coef.value_or(0.001) : 0,
                    .estimator = estimator_of("kl_loss_type", config.kl_loss_type),
                    .limit = 10};
  if (!config.use_kl_in_reward) return loss;
  require_off("verl", "use_kl_in_reward", loss.beta != 0,
              "a KL term in both the reward and the loss");
  require_off("verl", "kl_penalty", estimator_of("kl_penalty", config.kl_penalty) != Estimator::k1,
              "a penalty in the reward other than kl");
  require_off("verl", "kl_ctrl.type", config.kl_ctrl.type != "fixed",
              "a coefficient that is not fixed");
  return {.beta = config.kl_ctrl.kl_coef, .estimator = Estimator::in_reward};
}

PolicyGradient verl_of_release(const Verl& config) {
  const auto release = Release::of_verl(config.version);
  require_off("verl", "entropy_coeff", config.entropy_coeff != 0, "the entropy bonus");
  require_off("verl", "use_pf_ppo", config.use_pf_ppo, "resampling the rows");
  const auto& correction = config.rollout_correction;
  require_off("verl", "rollout_correction",
              correction.rollout_is || correction.rollout_rs || correction.bypass_mode,
              "the ratio to the rollout engine's own log-probabilities");

  PolicyGradient objective{
      .name = text("verl's ", config.loss_mode, " with ", config.loss_agg_mode),
      .advantage = advantage_of(config, release),
      .kl = kl_of(config),
      .source = release.source()};
  objective.surrogate = surrogate_of(config, objective.source);
  objective.normaliser = aggregation_of(config, release, objective.source);
  const bool early_gspo = config.loss_mode == "gspo" && release.before("0.9.1");
  if (early_gspo || config.loss_mode == "sapo") {
    objective.name = "verl's " + config.loss_mode;
    objective.kl.normaliser = objective.normaliser;
    objective.normaliser = kSequenceMean;
  }
  if (early_gspo && config.loss_agg_mode != "seq-mean-token-mean") {
    objective.source.notes.emplace_back(
        "Before verl 0.9.1, gspo takes a mean of sequence means, whatever loss_agg_mode says.");
  }
  detail::require_objective(objective);
  return objective;
}

}  // namespace

PolicyGradient verl(const Verl& config) {
  return detail::with_other_releases(verl_of_release(config), verl_of_release, config,
                                     {"0.9.1", "0.9.0", "0.7.0"});
}

}  // namespace xray::intended
