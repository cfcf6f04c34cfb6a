#include "token_xray/measure_samples.hpp"

#include "probe_model/probe_state.hpp"
#include "probe_model/sample_trial.hpp"

namespace xray {
namespace detail {
namespace {

SampleMeasurement measurement_of(std::string_view operation, const SampleBatch& samples,
                                 const Layout& layout, const Options& options) {
  const Batch batch = make_batch(layout);
  const ProbeSettings probe_settings = probe_settings_of(operation, options);
  return {samples.sample_objective(), batch, make_probe_weights(batch, probe_settings),
          loss_of(operation, options), std::max(probe_settings.stored, probe_settings.computed)};
}

std::shared_ptr<Probe> frozen_like(const Probe& model, const ProbeWeights& planted) {
  auto probe = isolated_probe(
      planted, {model.head_weight().scalar_type(), model.state().autocast, model.device()});
  for (const torch::Tensor& parameter : probe->parameters()) parameter.set_requires_grad(false);
  return probe;
}

Measured measure_in_process(const SampleStepWithOptimizer& step, bool takes_optimizer,
                            const SampleBatch& batch, const Options& options) {
  constexpr std::string_view kOperation = "measure_samples";
  const SampleTrial samples(kOperation, batch, options);
  Trial trial(kOperation, samples.layout(), options);
  return samples.measurement().judge(samples.run(trial, step, takes_optimizer));
}

}  // namespace

SampleTrial::SampleTrial(std::string_view operation, const SampleBatch& batch,
                         const Options& options)
    : layout_(batch.sample_objective()->layout({.prompts = options.prompts,
                                                .adds_bos = options.adds_bos,
                                                .adds_eos = options.adds_eos,
                                                .ends_with_eos = options.ends_with_eos,
                                                .bos_id = options.bos_id,
                                                .eos_id = options.eos_id,
                                                .boundary_targets = options.boundary_targets,
                                                .seed = options.seed})),
      measurement_(measurement_of(operation, batch, layout_, options)) {}

Reading SampleTrial::run(Trial& trial, const SampleStepWithOptimizer& step,
                         bool takes_optimizer) const {
  const auto reference = frozen_like(trial.probe(), measurement_.reference());
  const auto old_policy = frozen_like(trial.probe(), measurement_.old_policy());
  const Samples samples{measurement_.samples(), *reference, *old_policy};
  trial.run([&] { step(trial.probe(), samples, trial.optimizer()); });
  return trial.result(takes_optimizer);
}

}  // namespace detail

Measured measure_samples(const SampleStep& step, const SampleBatch& batch, const Options& options) {
  return detail::measure_in_process(
      [&](Probe& model, const Samples& samples, torch::optim::Optimizer&) { step(model, samples); },
      false, batch, options);
}

Measured measure_samples(const SampleStepWithOptimizer& step, const SampleBatch& batch,
                         const Options& options) {
  return detail::measure_in_process(step, true, batch, options);
}

}  // namespace xray
