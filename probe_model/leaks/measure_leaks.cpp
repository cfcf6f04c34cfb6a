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

ProbeTypes types_of(std::string_view operation, const LeakOptions& options) {
  const ProbeSettings probe_settings =
      probe_settings_of(operation, {.dtype = options.dtype, .autocast = options.autocast});
  require(options.device.is_cpu() || at::getAccelerator() == options.device.type(), operation,
          ": this LibTorch has no device ", options.device, ".");
  const bool wide = probe_settings.stored == Precision::float64;
  return {options.dtype.value_or(wide ? torch::kFloat64 : torch::kFloat32), options.autocast,
          options.device};
}

/// What the probe was given in this thread's current forward pass.
thread_local std::pair<torch::Tensor, Marks> given;

void watch(Probe& probe, const std::shared_ptr<LeakTrial>& trial, bool on_rank) {
  ProbeState& state = probe.state();
  state.on_forward = [](const torch::Tensor& ids, const Inputs& inputs) {
    given = {ids, marks_of(ids, inputs)};
  };
  state.on_embedded = [trial, on_rank, table = state.embedding](const torch::Tensor& embedded) {
    auto [ids, marks] = std::exchange(given, {});
    // On a rank the gated passes stop before the table, since a hook on it may reduce its gradient.
    // They then reach no parameter, and so start no collective call.
    trial->on_embedded(ids, on_rank ? embedded : table, embedded, std::move(marks));
    return embedded;
  };
  state.on_hidden = [trial](const torch::Tensor& hidden) {
    trial->on_hidden(hidden);
    return hidden;
  };
}

}  // namespace

LeakReport measure_probe_leaks(std::string_view operation, const StepOn& step,
                               const Lengths& lengths, const LeakOptions& options,
                               const Launcher& launch) {
  const auto new_trial = [&] { return std::make_shared<LeakTrial>(operation, lengths, options); };
  const std::shared_ptr<LeakTrial> whole = new_trial();
  const LeakBatch& batch = whole->recorder().batch();
  const ProbeTypes types = types_of(operation, options);
  const auto run = [&](const std::shared_ptr<LeakTrial>& trial, Rank* rank) {
    const std::shared_ptr<Probe> probe = live_probe(batch.vocab(), types, options.seed);
    watch(*probe, trial, rank != nullptr);
    trial->run([&](const Sequences& sequences) {
      torch::optim::SGD optimizer(probe->parameters(), 0.0);
      step(*probe, sequences, optimizer, rank);
    });
  };
  if (launch) {
    whole->recorder().merge_ranks(launch({.lengths = batch.lengths()}, [&](Rank& rank) {
      const std::shared_ptr<LeakTrial> own = new_trial();
      run(own, &rank);
      return own->recorder().rank_part();
    }));
  } else {
    run(whole, nullptr);
  }
  return whole->report();
}

}  // namespace detail

LeakReport measure_leaks(const Step& step, const Lengths& lengths, const LeakOptions& options) {
  const auto run = [&](Probe& model, const Sequences& all, auto& optimizer, Rank*) {
    step(model, all, optimizer);
  };
  return detail::measure_probe_leaks("measure_leaks", run, lengths, options);
}

}  // namespace xray
