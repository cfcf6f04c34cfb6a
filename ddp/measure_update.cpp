#include "ddp/launch.hpp"
#include "intended/require.hpp"
#include "probe_model/update_watch.hpp"
#include "token_xray/ddp_updates.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/support/require.hpp"
#include "xray/updates/merge_updates.hpp"

namespace xray {

Update measure_ddp_update(const RankStep& step, const Lengths& lengths, const Ranks& ranks,
                          const LoopOptions& updating, const Options& options,
                          std::source_location place) {
  using namespace detail;
  constexpr std::string_view kOperation = "measure_ddp_update";
  const Layout layout = layout_of(kOperation, lengths, options);
  Trial trial(kOperation, layout, options, shrink_for(updating));
  UpdateWatch watch(kOperation, trial, updating, options, true);
  if (!ranks.split.empty()) require_split(kOperation, ranks.split, layout.lengths.size());

  const Launch launch{std::string(kOperation), ranks, text(step.type(), layout_digest(layout)),
                      place};
  return merge_updates(kOperation, run_on_ranks(launch, [&](Rank& rank) {
                         watch.run(step.on(rank));
                         return update_part(watch.update(), trial.batch());
                       }));
}

}  // namespace xray
