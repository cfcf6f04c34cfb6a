// The leak check on the probe, which reports its embedded ids and final hidden state itself.
#include <torch/torch.h>

#include "probe_model/attention_rule.hpp"
#include "probe_model/leaks/leak_trial.hpp"
#include "probe_model/probe_state.hpp"
#include "probe_model/trial.hpp"
#include "xray/support/require.hpp"

namespace xray {
namespace detail {
namespace {

Marks marks_of(const torch::Tensor& ids, const Inputs& inputs) {
  const auto per_place = [&](const torch::Tensor& values) {
    return integers_of(values.reshape({-1, ids.size(1)}).expand_as(ids));
  };
  Marks marks{.seen = true, .positions = per_place(positions_of(ids, inputs))};
  if (inputs.cumulative_lengths.defined()) {
    marks.cumulative_lengths = integers_of(inputs.cumulative_lengths);
  }
  if (const torch::Tensor& mask = inputs.attention_mask; mask.defined() && mask.dim() == 2) {
    marks.real = per_place(mask != 0);
  } else if (mask.defined()) {
    const torch::Tensor visible = mask.is_floating_point() ? mask > kHiddenScore : mask != 0;
    marks.first_key = per_place(visible.to(torch::kUInt8).argmax(-1));
  }
  return marks;
}

ProbeTypes types_of(const LeakOptions& options) {
  const ProbeSettings probe_settings =
      probe_settings_of("measure_leaks", {.dtype = options.dtype, .autocast = options.autocast});
  require(options.device.is_cpu() || at::getAccelerator() == options.device.type(),
          "measure_leaks: this LibTorch has no device ", options.device, ".");
  const bool wide = probe_settings.stored == Precision::float64;
  return {options.dtype.value_or(wide ? torch::kFloat64 : torch::kFloat32), options.autocast,
          options.device};
}

/// What the probe was given in this thread's current forward pass.
thread_local std::pair<torch::Tensor, Marks> given;

}  // namespace
}  // namespace detail

LeakReport measure_leaks(const Step& step, const Lengths& lengths, const LeakOptions& options) {
  using detail::given;
  const auto trial = std::make_shared<detail::LeakTrial>(lengths, options);
  const std::shared_ptr<Probe> probe =
      detail::live_probe(trial->vocab(), detail::types_of(options), options.seed);
  detail::ProbeState& state = probe->state();
  state.on_forward = [](const torch::Tensor& ids, const Inputs& inputs) {
    given = {ids, detail::marks_of(ids, inputs)};
  };
  state.on_embedded = [trial, table = state.embedding](const torch::Tensor& embedded) {
    auto [ids, marks] = std::exchange(given, {});
    trial->on_embedded(ids, table, embedded, std::move(marks));
    return embedded;
  };
  state.on_hidden = [trial](const torch::Tensor& hidden) {
    trial->on_hidden(hidden);
    return hidden;
  };
  return trial->run([&](const Sequences& sequences) {
    torch::optim::SGD optimizer(probe->parameters(), 0.0);
    step(*probe, sequences, optimizer);
  });
}

}  // namespace xray
