// The closed forms: supervised, preference and policy-gradient objectives.
#include "intended/pair_losses.hpp"
#include "intended/policy_gradient_parts.hpp"
#include "python/src/binder.hpp"
#include "token_xray/presets.hpp"

namespace xray::python {
namespace {

using namespace intended;

void bind_supervised(nb::module_& module) {
  module.def("target_counts", &target_counts);
  module.def("microbatches", &microbatches);
  module.def("token_mean", &token_mean);
  module.def("sequence_mean", &sequence_mean, nb::arg("targets"), nb::arg("count_empty") = true);
  module.def("mean_of_microbatch_means", &mean_of_microbatch_means);
  module.def("first_microbatch_only", &first_microbatch_only);
  module.def("labels_equal_to_pad_masked", &labels_equal_to_pad_masked);
  module.def("per_rank_mean", &per_rank_mean);
  module.def("with_multiplicity", &with_multiplicity);
  module.def("fixed_denominator", &fixed_denominator);
}

void bind_preference(nb::module_& module) {
  nb::class_<Preference>(module, "Preference")
      .def(nb::init<>())
      .def_rw("loss_type", &Preference::loss_type)
      .def_rw("loss_weights", &Preference::loss_weights)
      .def_rw("beta", &Preference::beta)
      .def_rw("label_smoothing", &Preference::label_smoothing)
      .def_rw("ld_alpha", &Preference::ld_alpha)
      .def_rw("f_divergence_type", &Preference::f_divergence_type)
      .def_rw("f_alpha_divergence_coef", &Preference::f_alpha_divergence_coef)
      .def_rw("discopop_tau", &Preference::discopop_tau)
      .def_rw("simpo_gamma", &Preference::simpo_gamma)
      .def_rw("version", &Preference::version);
  nb::class_<Pairs>(module, "Pairs")
      .def(nb::init<>())
      .def_rw("log_probs", &Pairs::log_probs)
      .def_rw("reference_log_probs", &Pairs::reference_log_probs)
      .def_rw("prompt_targets", &Pairs::prompt_targets);
  nb::class_<Kto>(module, "Kto")
      .def(nb::init<>())
      .def_rw("beta", &Kto::beta)
      .def_rw("desirable_weight", &Kto::desirable_weight)
      .def_rw("undesirable_weight", &Kto::undesirable_weight)
      .def_rw("baseline", &Kto::baseline);
  module.def("require_objective", nb::overload_cast<const Preference&>(&detail::require_objective));
  module.def("preference", &preference, nb::arg("objective"), nb::arg("pairs"), nb::arg("split"));
  module.def("kto", &kto);
}

void bind_parts(nb::module_& module) {
  nb::class_<Advantage> advantage(module, "Advantage");
  nb::enum_<Advantage::Baseline>(advantage, "Baseline")
      .value("group_mean", Advantage::Baseline::group_mean)
      .value("leave_one_out", Advantage::Baseline::leave_one_out)
      .value("batch_mean", Advantage::Baseline::batch_mean)
      .value("none", Advantage::Baseline::none);
  nb::enum_<Advantage::Scale>(advantage, "Scale")
      .value("group", Advantage::Scale::group)
      .value("batch", Advantage::Scale::batch)
      .value("advantages", Advantage::Scale::advantages)
      .value("none", Advantage::Scale::none);
  advantage.def(nb::init<>())
      .def_rw("baseline", &Advantage::baseline)
      .def_rw("scale", &Advantage::scale)
      .def_rw("epsilon", &Advantage::epsilon)
      .def_rw("unbiased", &Advantage::unbiased)
      .def_rw("groups_of_one", &Advantage::groups_of_one);

  nb::class_<Surrogate> surrogate(module, "Surrogate");
  nb::enum_<Surrogate::Kind>(surrogate, "Kind")
      .value("clipped", Surrogate::Kind::clipped)
      .value("clamped", Surrogate::Kind::clamped)
      .value("soft_gate", Surrogate::Kind::soft_gate)
      .value("gamma", Surrogate::Kind::gamma)
      .value("constant", Surrogate::Kind::constant);
  nb::enum_<Surrogate::Level>(surrogate, "Level")
      .value("token", Surrogate::Level::token)
      .value("sequence_mean", Surrogate::Level::sequence_mean)
      .value("sequence_product", Surrogate::Level::sequence_product);
  nb::class_<Surrogate::BySign>(surrogate, "BySign")
      .def_rw("positive", &Surrogate::BySign::positive)
      .def_rw("negative", &Surrogate::BySign::negative);
  surrogate.def_rw("kind", &Surrogate::kind)
      .def_rw("level", &Surrogate::level)
      .def_rw("low", &Surrogate::low)
      .def_rw("high", &Surrogate::high)
      .def_rw("delta", &Surrogate::delta)
      .def_rw("tau", &Surrogate::tau)
      .def_rw("k", &Surrogate::k)
      .def_rw("lambda_", &Surrogate::lambda);

  nb::class_<Normaliser> normaliser(module, "Normaliser");
  nb::enum_<Normaliser::Count>(normaliser, "Count")
      .value("tokens", Normaliser::Count::tokens)
      .value("rows_times_length", Normaliser::Count::rows_times_length)
      .value("rows", Normaliser::Count::rows)
      .value("one", Normaliser::Count::one);
  nb::enum_<Normaliser::Scope>(normaliser, "Scope")
      .value("update", Normaliser::Scope::update)
      .value("rank", Normaliser::Scope::rank)
      .value("microbatch", Normaliser::Scope::microbatch)
      .value("generation", Normaliser::Scope::generation)
      .value("generation_share", Normaliser::Scope::generation_share);
  normaliser.def_rw("count", &Normaliser::count)
      .def_rw("scope", &Normaliser::scope)
      .def_rw("factor", &Normaliser::factor)
      .def_rw("epsilon", &Normaliser::epsilon);

  nb::class_<KlTerm> kl(module, "KlTerm");
  nb::enum_<KlTerm::Estimator>(kl, "Estimator")
      .value("k1", KlTerm::Estimator::k1)
      .value("k2", KlTerm::Estimator::k2)
      .value("k3", KlTerm::Estimator::k3)
      .value("abs", KlTerm::Estimator::abs)
      .value("k3_times_ratio", KlTerm::Estimator::k3_times_ratio)
      .value("k3_times_row_ratio", KlTerm::Estimator::k3_times_row_ratio)
      .value("in_reward", KlTerm::Estimator::in_reward);
  kl.def_rw("beta", &KlTerm::beta)
      .def_rw("estimator", &KlTerm::estimator)
      .def_rw("limit", &KlTerm::limit);
}

void bind_policy_gradient(nb::module_& module) {
  nb::class_<PolicyGradient>(module, "PolicyGradient")
      .def(nb::init<>())
      .def_rw("name", &PolicyGradient::name)
      .def_rw("advantage", &PolicyGradient::advantage)
      .def_rw("surrogate", &PolicyGradient::surrogate)
      .def_rw("normaliser", &PolicyGradient::normaliser)
      .def_rw("kl", &PolicyGradient::kl)
      .def_rw("mask_truncated", &PolicyGradient::mask_truncated);
  nb::class_<Rollouts>(module, "Rollouts")
      .def(nb::init<>())
      .def_rw("log_probs", &Rollouts::log_probs)
      .def_rw("old_log_probs", &Rollouts::old_log_probs)
      .def_rw("reference_log_probs", &Rollouts::reference_log_probs)
      .def_rw("rewards", &Rollouts::rewards)
      .def_rw("group_sizes", &Rollouts::group_sizes)
      .def_rw("truncated", &Rollouts::truncated)
      .def_rw("generation_size", &Rollouts::generation_size);
  module.def("require_objective",
             nb::overload_cast<const PolicyGradient&>(&detail::require_objective));
  module.def("advantages", &advantages);
  module.def("policy_gradient", &policy_gradient, nb::arg("objective"), nb::arg("rollouts"),
             nb::arg("split"));
}

void bind_presets(nb::module_& module) {
  nb::class_<TrlGrpo>(module, "TrlGrpo")
      .def(nb::init<>())
      .def_rw("loss_type", &TrlGrpo::loss_type)
      .def_rw("scale_rewards", &TrlGrpo::scale_rewards)
      .def_rw("importance_sampling_level", &TrlGrpo::importance_sampling_level)
      .def_rw("epsilon", &TrlGrpo::epsilon)
      .def_rw("epsilon_high", &TrlGrpo::epsilon_high)
      .def_rw("delta", &TrlGrpo::delta)
      .def_rw("beta", &TrlGrpo::beta)
      .def_rw("use_bias_correction_kl", &TrlGrpo::use_bias_correction_kl)
      .def_rw("max_completion_length", &TrlGrpo::max_completion_length)
      .def_rw("mask_truncated_completions", &TrlGrpo::mask_truncated_completions)
      .def_rw("sapo_temperature_pos", &TrlGrpo::sapo_temperature_pos)
      .def_rw("sapo_temperature_neg", &TrlGrpo::sapo_temperature_neg)
      .def_rw("vespo_k_pos", &TrlGrpo::vespo_k_pos)
      .def_rw("vespo_lambda_pos", &TrlGrpo::vespo_lambda_pos)
      .def_rw("vespo_k_neg", &TrlGrpo::vespo_k_neg)
      .def_rw("vespo_lambda_neg", &TrlGrpo::vespo_lambda_neg)
      .def_rw("version", &TrlGrpo::version);
  nb::class_<TrlRloo>(module, "TrlRloo")
      .def(nb::init<>())
      .def_rw("epsilon", &TrlRloo::epsilon)
      .def_rw("epsilon_high", &TrlRloo::epsilon_high)
      .def_rw("beta", &TrlRloo::beta)
      .def_rw("normalize_advantages", &TrlRloo::normalize_advantages)
      .def_rw("mask_truncated_completions", &TrlRloo::mask_truncated_completions);
  nb::class_<Verl>(module, "Verl")
      .def(nb::init<>())
      .def_rw("loss_mode", &Verl::loss_mode)
      .def_rw("loss_agg_mode", &Verl::loss_agg_mode)
      .def_rw("loss_scale_factor", &Verl::loss_scale_factor)
      .def_rw("adv_estimator", &Verl::adv_estimator)
      .def_rw("norm_adv_by_std_in_grpo", &Verl::norm_adv_by_std_in_grpo)
      .def_rw("clip_ratio_low", &Verl::clip_ratio_low)
      .def_rw("clip_ratio_high", &Verl::clip_ratio_high)
      .def_rw("clip_ratio_c", &Verl::clip_ratio_c)
      .def_rw("kl_loss_coef", &Verl::kl_loss_coef)
      .def_rw("kl_loss_type", &Verl::kl_loss_type)
      .def_rw("tau_pos", &Verl::tau_pos)
      .def_rw("tau_neg", &Verl::tau_neg);
  module.def("trl_grpo", &trl_grpo);
  module.def("trl_rloo", &trl_rloo);
  module.def("verl", &verl);
}

const Binder binder(60, [](nb::module_& module) {
  nb::enum_<TrlVersion>(module, "TrlVersion")
      .value("v1_9", TrlVersion::v1_9)
      .value("v1_20", TrlVersion::v1_20);
  bind_supervised(module);
  bind_preference(module);
  bind_parts(module);
  bind_policy_gradient(module);
  bind_presets(module);
});

}  // namespace
}  // namespace xray::python
