#include "probe_model/measurements.hpp"
#include "probe_model/trial.hpp"
#include "token_xray/measure_updates.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/updates/merge_updates.hpp"

namespace xray {
namespace detail {

Report measure_step(std::string_view operation, const RunStep& step, const Layout& layout,
                    const Options& options, const Launcher& launch) {
  // A launcher makes a trial too, so that it refuses bad options before any process starts.
  Trial trial(operation, layout, options);
  const auto run = [&](Rank* rank) {
    step(trial, rank);
    return trial.recorder().result();
  };
  if (!launch) return make_report(run(nullptr).reading);
  return merge_ranks(operation, launch(layout, [&](Rank& rank) {
                       const TrialResult result = run(&rank);
                       return rank_part(result.reading, trial.batch(), result.passes);
                     }));
}

Update measure_one_update(std::string_view operation, const RunStep& step, const Layout& layout,
                          const LoopOptions& updating, const Options& options,
                          const Launcher& launch) {
  require_loop_options(operation, updating);
  Trial trial(operation, layout, options, updating);
  const auto run = [&](Rank* rank) {
    step(trial, rank);
    return trial.recorder().update();
  };
  if (!launch) return run(nullptr);
  return merge_updates(operation, launch(layout, [&](Rank& rank) {
                         return update_part(run(&rank), trial.batch());
                       }));
}

Epoch measure_all_updates(std::string_view operation, const RunStep& loop, const Layout& layout,
                          const LoopOptions& updating, const Options& options,
                          const Launcher& launch) {
  require_loop_options(operation, updating);
  Trial trial(operation, layout, options, updating);
  const auto run = [&](Rank* rank) {
    loop(trial, rank);
    return trial.recorder().epoch();
  };
  if (!launch) return with_own_rows(run(nullptr));
  return with_own_rows(merge_epochs(operation, launch(layout, [&](Rank& rank) {
                                      return epoch_part(run(&rank), trial.batch());
                                    })));
}

namespace {

RunStep in_this_process(const Step& step) {
  return [&step](Trial& trial, Rank*) { trial.run_step(step); };
}

}  // namespace
}  // namespace detail

Report measure(const Step& step, const Lengths& lengths, const Options& options) {
  using namespace detail;
  return measure_step("measure", in_this_process(step), layout_of("measure", lengths, options),
                      options);
}

Update measure_update(const Step& step, const Lengths& lengths, const LoopOptions& updating,
                      const Options& options) {
  using namespace detail;
  return measure_one_update("measure_update", in_this_process(step),
                            layout_of("measure_update", lengths, options), updating, options);
}

Epoch measure_epoch(const Step& loop, const Lengths& lengths, const LoopOptions& updating,
                    const Options& options) {
  using namespace detail;
  return measure_all_updates("measure_epoch", in_this_process(loop),
                             layout_of("measure_epoch", lengths, options), updating, options);
}

}  // namespace xray
