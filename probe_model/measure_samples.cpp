#include "token_xray/measure_samples.hpp"

#include "probe_model/measurements.hpp"
#include "probe_model/probe_state.hpp"
#include "probe_model/trial.hpp"
#include "xray/samples/sample_measurement.hpp"

namespace xray {
namespace detail {
namespace {

std::shared_ptr<Probe> frozen_like(const Probe& model, const ProbeWeights& planted) {
  auto probe = isolated_probe(
      planted, {model.head_weight().scalar_type(), model.state().autocast, model.device()});
  for (const torch::Tensor& parameter : probe->parameters()) parameter.set_requires_grad(false);
  return probe;
}

}  // namespace

Measured measure_sample_step(std::string_view operation, const SampleStepOn& step,
                             bool takes_optimizer, const SampleBatch& samples,
                             const Options& options, const Launcher& launch) {
  const Layout layout = samples.sample_objective()->layout(data_of(options));
  const Batch batch = make_batch(layout);
  const ProbeSettings types = probe_settings_of(operation, options);
  const SampleMeasurement measurement(samples.sample_objective(), batch,
                                      make_probe_weights(batch, types), loss_of(operation, options),
                                      std::max(types.stored, types.computed));
  const auto run = [&](Trial& trial, Rank* rank) {
    const auto reference = frozen_like(trial.probe(), measurement.reference());
    const auto old_policy = frozen_like(trial.probe(), measurement.old_policy());
    const Samples given{measurement.samples(), *reference, *old_policy};
    trial.run([&] { step(trial.probe(), given, rank, trial.optimizer()); });
    trial.end(takes_optimizer);
  };
  // The objective allows for the rounding of its log-probabilities, so float32 would not help.
  return measurement.judge(measure_step(operation, run, layout, options, launch, false).reading());
}

}  // namespace detail

Measured measure_samples(const SampleStep& step, const SampleBatch& batch, const Options& options) {
  const auto call = [&](Probe& model, const Samples& all, Rank*, auto&) { step(model, all); };
  return detail::measure_sample_step("measure_samples", call, false, batch, options);
}

Measured measure_samples(const SampleStepWithOptimizer& step, const SampleBatch& batch,
                         const Options& options) {
  const auto call = [&](Probe& model, const Samples& all, Rank*, auto& optimizer) {
    step(model, all, optimizer);
  };
  return detail::measure_sample_step("measure_samples", call, true, batch, options);
}

}  // namespace xray
