#include "token_xray/ddp_samples.hpp"

#include "ddp/measure_ranks.hpp"
#include "probe_model/sample_trial.hpp"

namespace xray {
namespace {

Measured measure_on_ranks(const RankSampleStepWithOptimizer& step, bool takes_optimizer,
                          const std::type_info& type, const SampleBatch& batch, const Ranks& ranks,
                          const Options& options, std::source_location place) {
  constexpr std::string_view kOperation = "measure_samples_ddp";
  const detail::SampleTrial samples(kOperation, batch, options);
  const auto body = [&](detail::Trial& trial, Rank& rank) {
    const auto own = [&](Probe& model, const Samples& all, torch::optim::Optimizer& optimizer) {
      step(model, all, rank, optimizer);
    };
    return samples.run(trial, own, takes_optimizer);
  };
  const Report merged =
      detail::measure_ranks(kOperation, samples.layout(), ranks, options, body, type.name(), place);
  return samples.measurement().judge(merged.reading());
}

}  // namespace

Measured measure_samples_ddp(const RankSampleStep& step, const SampleBatch& batch,
                             const Ranks& ranks, const Options& options,
                             std::source_location place) {
  return measure_on_ranks([&](Probe& model, const Samples& all, Rank& rank,
                              torch::optim::Optimizer&) { step(model, all, rank); },
                          false, step.target_type(), batch, ranks, options, place);
}

Measured measure_samples_ddp(const RankSampleStepWithOptimizer& step, const SampleBatch& batch,
                             const Ranks& ranks, const Options& options,
                             std::source_location place) {
  return measure_on_ranks(step, true, step.target_type(), batch, ranks, options, place);
}

}  // namespace xray
