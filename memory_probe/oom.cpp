#include "token_xray/oom.hpp"

#include <torch/csrc/autograd/graph_task.h>

#include <c10/util/ScopeExit.h>

#include "memory_probe/faulty_trial.hpp"
#include "memory_probe/meter.hpp"
#include "probe_model/probe_state.hpp"
#include "probe_model/recording_optimizer.hpp"
#include "xray/oom/oom_sweep.hpp"
#include "xray/support/require.hpp"
#include "xray/tracing/sequence_finder.hpp"

namespace xray {
namespace detail {
namespace {

/// No std::exception, so that it passes through a retry loop that catches those.
struct Runaway {};

bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

bool has_gradient(const Probe& probe) {
  return std::ranges::any_of(probe.parameters(), [](const torch::Tensor& parameter) {
    return parameter.grad().defined() && parameter.grad().any().item<bool>();
  });
}

}  // namespace

void require_sweep(std::string_view operation, const Options& options, const OomOptions& sweep) {
  require(options.device.is_cpu(), operation, ": faults are injected into the CPU allocator, but ",
          "the device is ", options.device, ". Run the step on the CPU.");
  require_oom_options(operation, sweep);
  probe_settings_of(operation, options);
  loss_of(operation, options);
}

void run_with_faults(Trial& trial, const Step& step, Injector& injector) {
  const SequenceFinder finder(trial.batch());
  Probe& probe = trial.probe();
  trial.run([&] {
    auto& on_forward = probe.state().on_forward;
    const auto observe = on_forward;
    const auto restore = c10::make_scope_exit([&] {
      on_forward = observe;
      release_failed_backward();
    });
    on_forward = [&](const torch::Tensor& input_ids, const Inputs& inputs) {
      // A checkpointed forward pass that runs again is part of the backward pass.
      if (in_backward()) return;
      injector.pause();
      if (observe) observe(input_ids, inputs);
      const torch::Tensor ids = input_ids.to(torch::kInt64).contiguous();
      const bool inherits = injector.recovering() && has_gradient(probe);
      const std::span<const int64_t> flat(ids.const_data_ptr<int64_t>(), ids.numel());
      if (!injector.begin_pass(finder.find(flat), ids.numel(), inherits)) throw Runaway{};
    };
    const Meter meter([&](int64_t bytes, int64_t live) {
      return !instrument_at_work() && injector.refuses(bytes, live, in_backward());
    });
    try {
      step(probe, trial.batch().sequences, trial.optimizer());
    } catch (const Runaway&) {
      throw std::runtime_error(runaway_error_text());
    }
  });
}

}  // namespace detail

OomReport sweep_oom(const Step& step, const Lengths& lengths, const Options& options,
                    const OomOptions& sweep) {
  using namespace detail;
  constexpr std::string_view kOperation = "sweep_oom";
  require_sweep(kOperation, options, sweep);
  const Layout layout = layout_of(kOperation, lengths, options);
  return sweep_faults(kOperation, sweep, 1, [&](const FaultPlan& plan) -> FaultRun {
    Trial trial(kOperation, layout, options);
    Injector injector(plan);
    const auto ended_by = [&](const std::string& error) -> FaultRun {
      if (injector.log().faults == 0) throw;
      return {injector.log(), std::nullopt, error};
    };
    try {
      run_with_faults(trial, step, injector);
    } catch (const c10::Error& error) {
      return ended_by(error.msg());
    } catch (const std::exception& error) {
      return ended_by(error.what());
    }
    return {injector.log(), make_report(trial.result(step.takes_optimizer())), ""};
  });
}

}  // namespace xray
