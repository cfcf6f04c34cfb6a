#include "ddp/measure_ranks.hpp"

#include "ddp/launch.hpp"
#include "intended/require.hpp"
#include "probe_model/probe_state.hpp"
#include "token_xray/ddp.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/support/require.hpp"

namespace xray {
namespace detail {

Report measure_ranks(std::string_view operation, const Layout& layout, const Ranks& ranks,
                     const Options& options, const RankTrial& body, std::string_view identity,
                     std::source_location place) {
  // The launcher makes one too, so that it refuses bad options before any process starts.
  Trial trial(operation, layout, options);
  if (!ranks.split.empty()) require_split(operation, ranks.split, layout.lengths.size());

  const Launch launch{std::string(operation), ranks, text(identity, layout_digest(layout)), place};
  const auto on_rank = [&](Rank& rank) {
    std::vector<std::vector<int64_t>> passes;
    auto& on_forward = trial.probe().state().on_forward;
    on_forward = [&passes, observe = on_forward](const torch::Tensor& ids, const Inputs& inputs) {
      if (observe) observe(ids, inputs);
      if (!torch::GradMode::is_enabled()) return;
      const torch::Tensor flat = ids.to(torch::kCPU, torch::kLong).contiguous();
      passes.emplace_back(flat.data_ptr<int64_t>(), flat.data_ptr<int64_t>() + flat.numel());
    };
    const Reading reading = body(trial, rank);
    return rank_part(reading, trial.batch(), passes);
  };
  return merge_ranks(operation, run_on_ranks(launch, on_rank));
}

}  // namespace detail

Report measure_ddp(const RankStep& step, const Lengths& lengths, const Ranks& ranks,
                   const Options& options, std::source_location place) {
  constexpr std::string_view kOperation = "measure_ddp";
  const auto body = [&](detail::Trial& trial, Rank& rank) {
    const Step own = step.on(rank);
    trial.run([&] { own(trial.probe(), trial.batch().sequences, trial.optimizer()); });
    return trial.result(own.takes_optimizer());
  };
  return detail::measure_ranks(kOperation, detail::layout_of(kOperation, lengths, options), ranks,
                               options, body, step.type(), place);
}

}  // namespace xray
