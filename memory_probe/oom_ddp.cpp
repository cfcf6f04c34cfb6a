#include "ddp/gloo.hpp"
#include "ddp/launch.hpp"
#include "intended/require.hpp"
#include "memory_probe/faulty_trial.hpp"
#include "token_xray/oom.hpp"
#include "xray/oom/oom_ranks.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/support/require.hpp"

namespace xray {

OomReport sweep_oom_ddp(const RankStep& step, const Lengths& lengths, const Ranks& ranks,
                        const Options& options, const OomOptions& sweep,
                        std::source_location place) {
  using namespace detail;
  constexpr std::string_view kOperation = "sweep_oom_ddp";
  require_sweep(kOperation, options, sweep);
  const Layout layout = layout_of(kOperation, lengths, options);
  if (!ranks.split.empty()) require_split(kOperation, ranks.split, layout.lengths.size());

  const auto on_rank = [&](Rank& rank) {
    const auto store = rank.group().getStore();
    const auto read = [&](const std::string& key) -> std::optional<std::string> {
      if (!store->check({key})) return std::nullopt;
      return store->get_to_str(key);
    };
    const auto run = [&](Injector& injector) {
      Trial trial(kOperation, layout, options);
      const Step own = step.on(rank);
      try {
        run_with_faults(trial, own, injector);
      } catch (...) {
        throw std::runtime_error(current_exception_text());
      }
      return rank_part(trial.result(own.takes_optimizer()), trial.batch());
    };
    return sweep_on_rank(
        kOperation, sweep,
        {.index = rank.index(),
         .world = rank.world(),
         .post = [&](const std::string& key, const std::string& value) { store->set(key, value); },
         .read = read,
         .collective_calls = [&] { return collective_calls(rank); },
         .run = run});
  };
  try {
    const Launch launch{std::string(kOperation), ranks, step.type() + layout_digest(layout), place};
    return sweep_from_rank(run_on_ranks(launch, on_rank).front());
  } catch (const RankFailure& failure) {
    // Running out of time may say nothing about the fault at which it happened.
    if (failure.kind() == RankFailure::Kind::timed_out) throw;
    if (const auto broken = sweep_from_failure(failure.what())) return *broken;
    throw;
  }
}

}  // namespace xray
