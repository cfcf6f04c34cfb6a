// The settings of TRL's and verl's policy gradients.
#include "token_xray/presets.hpp"

#include "python/src/binder.hpp"

namespace xray::python {
namespace {

using namespace intended;

void bind_trl(nb::module_& module) {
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
      .def_rw("reward_weights", &TrlGrpo::reward_weights)
      .def_rw("multi_objective_aggregation", &TrlGrpo::multi_objective_aggregation)
      .def_rw("top_entropy_quantile", &TrlGrpo::top_entropy_quantile)
      .def_rw("off_policy_mask_threshold", &TrlGrpo::off_policy_mask_threshold)
      .def_rw("entropy_coef", &TrlGrpo::entropy_coef)
      .def_rw("use_adaptive_entropy", &TrlGrpo::use_adaptive_entropy)
      .def_rw("use_vllm", &TrlGrpo::use_vllm)
      .def_rw("vllm_importance_sampling_correction", &TrlGrpo::vllm_importance_sampling_correction)
      .def_rw("version", &TrlGrpo::version)
      .def_rw("known_faults", &TrlGrpo::known_faults);
  nb::class_<TrlRloo>(module, "TrlRloo")
      .def(nb::init<>())
      .def_rw("epsilon", &TrlRloo::epsilon)
      .def_rw("epsilon_high", &TrlRloo::epsilon_high)
      .def_rw("beta", &TrlRloo::beta)
      .def_rw("normalize_advantages", &TrlRloo::normalize_advantages)
      .def_rw("mask_truncated_completions", &TrlRloo::mask_truncated_completions)
      .def_rw("reward_weights", &TrlRloo::reward_weights)
      .def_rw("reward_clip_range", &TrlRloo::reward_clip_range)
      .def_rw("version", &TrlRloo::version);
  module.def("trl_grpo", &trl_grpo, nb::arg("config"));
  module.def("trl_rloo", &trl_rloo, nb::arg("config"));
}

void bind_verl(nb::module_& module) {
  nb::class_<Verl::KlControl>(module, "VerlKlControl")
      .def_rw("type", &Verl::KlControl::type)
      .def_rw("kl_coef", &Verl::KlControl::kl_coef);
  nb::class_<Verl::RolloutCorrection>(module, "VerlRolloutCorrection")
      .def_rw("rollout_is", &Verl::RolloutCorrection::rollout_is)
      .def_rw("rollout_rs", &Verl::RolloutCorrection::rollout_rs)
      .def_rw("bypass_mode", &Verl::RolloutCorrection::bypass_mode);
  nb::class_<Verl>(module, "Verl")
      .def(nb::init<>())
      .def_rw("loss_mode", &Verl::loss_mode)
      .def_rw("loss_agg_mode", &Verl::loss_agg_mode)
      .def_rw("loss_scale_factor", &Verl::loss_scale_factor)
      .def_rw("adv_estimator", &Verl::adv_estimator)
      .def_rw("norm_adv_by_std_in_grpo", &Verl::norm_adv_by_std_in_grpo)
      .def_rw("clip_ratio", &Verl::clip_ratio)
      .def_rw("clip_ratio_low", &Verl::clip_ratio_low, nb::for_setter(nb::arg().none()))
      .def_rw("clip_ratio_high", &Verl::clip_ratio_high, nb::for_setter(nb::arg().none()))
      .def_rw("clip_ratio_c", &Verl::clip_ratio_c)
      .def_rw("use_kl_loss", &Verl::use_kl_loss)
      .def_rw("kl_loss_coef", &Verl::kl_loss_coef)
      .def_rw("kl_loss_type", &Verl::kl_loss_type)
      .def_rw("tau_pos", &Verl::tau_pos)
      .def_rw("tau_neg", &Verl::tau_neg)
      .def_rw("use_kl_in_reward", &Verl::use_kl_in_reward)
      .def_rw("kl_penalty", &Verl::kl_penalty)
      .def_rw("kl_ctrl", &Verl::kl_ctrl)
      .def_rw("entropy_coeff", &Verl::entropy_coeff)
      .def_rw("use_pf_ppo", &Verl::use_pf_ppo)
      .def_rw("rollout_correction", &Verl::rollout_correction)
      .def_rw("version", &Verl::version);
  module.def("verl", &verl, nb::arg("config"));
}

const Binder binder(62, [](nb::module_& module) {
  bind_trl(module);
  bind_verl(module);
});

}  // namespace
}  // namespace xray::python
