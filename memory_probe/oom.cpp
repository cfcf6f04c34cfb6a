#include "token_xray/oom.hpp"

#include <torch/csrc/autograd/graph_task.h>

#include <c10/util/ScopeExit.h>

#include "ddp/gloo.hpp"
#include "ddp/launch.hpp"
#include "ddp/measure_ranks.hpp"
#include "memory_probe/allocation_counter.hpp"
#include "probe_model/probe_state.hpp"
#include "probe_model/recording_optimizer.hpp"
#include "probe_model/trial.hpp"
#include "xray/oom/oom_ranks.hpp"
#include "xray/oom/oom_sweep.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/support/require.hpp"
#include "xray/tracing/sequence_finder.hpp"

namespace xray {
namespace {

using namespace detail;

/// Stops a step that retries without end. It is no std::exception, so a retry loop misses it.
struct Runaway {};

bool in_backward() { return torch::autograd::get_current_graph_task_id() != -1; }

bool has_gradient(const Probe& probe) {
  return std::ranges::any_of(probe.parameters(), [](const torch::Tensor& parameter) {
    return parameter.grad().defined() && parameter.grad().any().item<bool>();
  });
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
    const AllocationCounter counter([&](int64_t bytes, int64_t live) {
      return !instrument_at_work() && injector.refuses(bytes, live, in_backward());
    });
    try {
      step(probe, trial.batch().sequences, trial.optimizer());
    } catch (const Runaway&) {
      throw std::runtime_error(runaway_error_text());
    }
  });
  trial.end(step.takes_optimizer());
}

struct Sweep {
  std::string_view operation;
  Layout layout;
  const Options& options;
  const OomOptions& settings;

  Reading run(const Step& step, Injector& injector) const {
    Trial trial(operation, layout, options);
    run_with_faults(trial, step, injector);
    return trial.recorder().result().reading;
  }

  OomReport in_this_process(const Step& step) const {
    return sweep_faults(operation, settings, 1, [&](const FaultPlan& plan) -> FaultRun {
      Injector injector(plan);
      try {
        const Report report = make_report(run(step, injector));
        return {injector.log(), report, ""};
      } catch (const std::exception&) {
        if (injector.log().faults == 0) throw;
        return {injector.log(), std::nullopt, current_exception_text()};
      }
    });
  }

  std::string on_rank(const RankStep& step, Rank& rank) const {
    const auto store = rank.group().getStore();
    const auto read = [&](const std::string& key) -> std::optional<std::string> {
      if (!store->check({key})) return std::nullopt;
      return store->get_to_str(key);
    };
    const Batch batch = make_batch(layout);
    const auto run_once = [&](Injector& injector) {
      try {
        return rank_part(run(step.on(rank), injector), batch);
      } catch (...) {
        throw std::runtime_error(current_exception_text());
      }
    };
    return sweep_on_rank(
        operation, settings,
        {.index = rank.index(),
         .world = rank.world(),
         .post = [&](const std::string& key, const std::string& value) { store->set(key, value); },
         .read = read,
         .collective_calls = [&] { return collective_calls(rank); },
         .run = run_once});
  }
};

Sweep checked_sweep(std::string_view operation, const Lengths& lengths, const Options& options,
                    const OomOptions& settings) {
  require(options.device.is_cpu(), operation, ": faults are injected into the CPU allocator, but ",
          "the device is ", options.device, ". Run the step on the CPU.");
  require_oom_options(operation, settings);
  require_options(operation, options);
  return {operation, layout_of(operation, lengths, options), options, settings};
}

}  // namespace

OomReport sweep_oom(const Step& step, const Lengths& lengths, const Options& options,
                    const OomOptions& sweep) {
  return checked_sweep("sweep_oom", lengths, options, sweep).in_this_process(step);
}

OomReport sweep_oom_ddp(const RankStep& step, const Lengths& lengths, const Ranks& ranks,
                        const Options& options, const OomOptions& sweep,
                        std::source_location place) {
  const Sweep checked = checked_sweep("sweep_oom_ddp", lengths, options, sweep);
  const Launcher launch = launcher_of(checked.operation, ranks, step.type(), place);
  try {
    return sweep_from_rank(
        launch(checked.layout, [&](Rank& rank) { return checked.on_rank(step, rank); }).front());
  } catch (const RankFailure& failure) {
    // Running out of time may say nothing about the fault at which it happened.
    if (failure.kind() == RankFailure::Kind::timed_out) throw;
    if (const auto broken = sweep_from_failure(failure.what())) return *broken;
    throw;
  }
}

}  // namespace xray
