// Preference and RL steps on two real ranks.
#include "scenarios/completion_batch.hpp"
#include "token_xray/gtest.hpp"

namespace {

using xray::Probe;
using xray::Rank;
using xray::Samples;
using xray::intended::trl_grpo;
using xray::scenarios::clipped_loss;
using xray::scenarios::CompletionBatch;
using xray::scenarios::group_advantages;

std::string cause_of(const xray::Measured& run) {
  const auto causes = xray::check_weights(run.report, run.intended).causes;
  return causes.empty() ? "" : causes[0].id;
}

/// Rank 0 takes 3 rows and rank 1 the other 5, so the first group lies on both.
xray::RankSampleStep policy_step(bool counts_all_ranks, size_t microbatch) {
  return [=](Probe& model, const Samples& samples, Rank& rank) {
    xray::Ddp ddp(model, rank);
    const size_t first = rank.index() == 0 ? 0 : 3;
    const size_t end = rank.index() == 0 ? 3 : 8;
    const std::span rows(samples.rows);
    const double own = CompletionBatch(rows.subspan(first, end - first)).mask.sum().item<double>();
    const double tokens = counts_all_ranks ? rank.sum(own) / rank.world() : own;
    for (size_t i = first; i < end; i += microbatch) {
      const size_t count = std::min(microbatch, end - i);
      const auto guard = ddp.no_sync(i + count < end);
      const CompletionBatch batch(rows.subspan(i, count));
      const auto log_probs = ddp.run([&] { return batch.log_probs(model); });
      const auto losses = clipped_loss((log_probs - batch.log_probs(samples.old_policy)).exp(),
                                       group_advantages(rows, 4).narrow(0, i, count));
      ((losses * batch.mask).sum() / tokens).backward();
    }
  };
}

TEST(SamplesOnRanks, DapoNeedsTheTokensOfAllRanks) {
  const auto batch = xray::rollout_groups(trl_grpo(), {.off_policy = true});
  const auto [report, intended] = xray::measure_samples_ddp(policy_step(true, 2), batch);
  EXPECT_WEIGHTS(report, intended);
  EXPECT_EQ(report.split(), (xray::Split{{{0, 1}, {2}}, {{3, 4}, {5, 6}, {7}}}));
  EXPECT_EQ(cause_of(xray::measure_samples_ddp(policy_step(false, 2), batch)), "loss-per-rank");
}

TEST(SamplesOnRanks, BnpoFollowsTheObservedMicroBatches) {
  const auto batch = xray::rollout_groups(trl_grpo({.loss_type = "bnpo"}));
  EXPECT_EQ(cause_of(xray::measure_samples_ddp(policy_step(false, 5), batch)), "");
  EXPECT_EQ(cause_of(xray::measure_samples_ddp(policy_step(true, 5), batch)), "loss-dapo");
}

TEST(SamplesOnRanks, DpoMustGoThroughTheReducer) {
  const auto run = [](bool reduces) {
    const auto step = [=](Probe& model, const Samples& samples, Rank& rank,
                          torch::optim::Optimizer& optimizer) {
      xray::Ddp ddp(model, rank);
      const CompletionBatch batch(std::span(samples.rows).subspan(4 * rank.index(), 4));
      const auto forward = [&] { return batch.log_probs(model); };
      const auto log_probs = reduces ? ddp.run(forward) : forward();
      const auto sums = ((log_probs - batch.log_probs(samples.reference)) * batch.mask).sum(1);
      const auto margins = sums.slice(0, 0, {}, 2) - sums.slice(0, 1, {}, 2);
      (-torch::log_sigmoid(0.1 * margins)).mean().backward();
      optimizer.step();
    };
    return xray::measure_samples_ddp(step, xray::preference_pairs({}), {.world = 2});
  };
  EXPECT_EQ(cause_of(run(true)), "");
  EXPECT_THAT(cause_of(run(false)), testing::HasSubstr("reduc"));
}

}  // namespace
