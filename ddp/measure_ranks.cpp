// The public measurements on ranks.
#include "ddp/measure_ranks.hpp"

#include "ddp/launch.hpp"
#include "intended/require.hpp"
#include "probe_model/leaks/leak_trial.hpp"
#include "probe_model/trial.hpp"
#include "token_xray/ddp_leaks.hpp"
#include "token_xray/ddp_samples.hpp"
#include "token_xray/ddp_updates.hpp"
#include "xray/ranks/merge_ranks.hpp"

namespace xray {
namespace {

using namespace detail;

RunStep on_each_rank(const RankStep& step) {
  return [&step](Trial& trial, Rank* rank) { trial.run_step(step.on(*rank)); };
}

}  // namespace

Launcher detail::launcher_of(std::string_view operation, const Ranks& ranks, const char* step_type,
                             std::source_location place) {
  return [=](const Layout& layout, const RankFunction& function) {
    if (!ranks.split.empty()) require_split(operation, ranks.split, layout.lengths.size());
    return run_on_ranks({std::string(operation), ranks, step_type + layout_digest(layout), place},
                        function);
  };
}

Report measure_ddp(const RankStep& step, const Lengths& lengths, const Ranks& ranks,
                   const Options& options, std::source_location place) {
  constexpr std::string_view kName = "measure_ddp";
  return measure_step(kName, on_each_rank(step), layout_of(kName, lengths, options), options,
                      launcher_of(kName, ranks, step.type(), place));
}

Update measure_ddp_update(const RankStep& step, const Lengths& lengths, const Ranks& ranks,
                          const LoopOptions& updating, const Options& options,
                          std::source_location place) {
  constexpr std::string_view kName = "measure_ddp_update";
  return measure_one_update(kName, on_each_rank(step), layout_of(kName, lengths, options), updating,
                            options, launcher_of(kName, ranks, step.type(), place));
}

Epoch measure_ddp_epoch(const RankStep& loop, const Lengths& lengths, const Ranks& ranks,
                        const LoopOptions& updating, const Options& options,
                        std::source_location place) {
  constexpr std::string_view kName = "measure_ddp_epoch";
  return measure_all_updates(kName, on_each_rank(loop), layout_of(kName, lengths, options),
                             updating, options, launcher_of(kName, ranks, loop.type(), place));
}

LeakReport measure_ddp_leaks(const RankStep& step, const Lengths& lengths, const Ranks& ranks,
                             const LeakOptions& options, std::source_location place) {
  constexpr std::string_view kName = "measure_ddp_leaks";
  const auto call = [&](Probe& model, const Sequences& all, auto& optimizer, Rank* rank) {
    step.on (*rank)(model, all, optimizer);
  };
  return measure_probe_leaks(kName, call, lengths, options,
                             launcher_of(kName, ranks, step.type(), place));
}

Measured measure_samples_ddp(const RankSampleStep& step, const SampleBatch& batch,
                             const Ranks& ranks, const Options& options,
                             std::source_location place) {
  constexpr std::string_view kName = "measure_samples_ddp";
  const auto call = [&](Probe& model, const Samples& all, Rank* rank, auto&) {
    step(model, all, *rank);
  };
  return measure_sample_step(kName, call, false, batch, options,
                             launcher_of(kName, ranks, step.target_type().name(), place));
}

Measured measure_samples_ddp(const RankSampleStepWithOptimizer& step, const SampleBatch& batch,
                             const Ranks& ranks, const Options& options,
                             std::source_location place) {
  constexpr std::string_view kName = "measure_samples_ddp";
  const auto call = [&](Probe& model, const Samples& all, Rank* rank, auto& optimizer) {
    step(model, all, *rank, optimizer);
  };
  return measure_sample_step(kName, call, true, batch, options,
                             launcher_of(kName, ranks, step.target_type().name(), place));
}

}  // namespace xray
