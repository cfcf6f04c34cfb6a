#include <sys/resource.h>

#include "ddp/launch.hpp"
#include "tests/ddp/steps.hpp"
#include "token_xray/gtest.hpp"

namespace {

using namespace std::chrono_literals;
using steps::loss_sum;
using steps::targets_in;
using testing::HasSubstr;
using xray::Probe;
using xray::Rank;
using xray::Sequences;

std::string cause_of(const xray::Report& report) {
  const xray::Verdict verdict = xray::check_token_mean(report);
  return verdict.passed() ? "pass" : verdict.causes.at(0).id;
}

TEST(Trainer, WeighsEveryTokenEquallyOnThreeRanks) {
  const auto step = [](xray::Probe& model, const xray::Sequences& all, xray::Rank& rank) {
    xray::Ddp ddp(model, rank);
    const xray::Sequences own = rank.microbatches(all)[0];
    const double targets = rank.sum(targets_in(own));
    for (size_t i = 0; i < own.size(); ++i) {
      const auto guard = ddp.no_sync(i + 1 < own.size());
      const torch::Tensor ids = torch::tensor(own[i]).unsqueeze(0);
      ddp.loss(ids, ids, {}, targets / rank.world()).backward();
    }
  };
  EXPECT_TOKEN_MEAN(xray::measure_ddp(step, {5, 9, 3, 12, 7}, {.world = 3, .timeout = 30s}));
}

TEST(MeasureDdp, RecordsWhatEachRankReceivedAndNotWhatItWasOffered) {
  const auto step = [](Probe& model, const Sequences& all, Rank& rank) {
    xray::Ddp ddp(model, rank);
    const Sequences own = rank.index() == 0 ? Sequences{all[2], all[0]} : Sequences{all[1], all[2]};
    for (const auto& sequence : own) (loss_sum(ddp, sequence) / targets_in(own)).backward();
  };
  const xray::Report report = xray::measure_ddp(step, {2, 4, 3});
  EXPECT_EQ(report.split(), (xray::Split{{{2}, {0}}, {{1}, {2}}}));
  // The ranks hold 3 and 5 targets.
  EXPECT_WEIGHTS(report, xray::Weights({{1. / 6}, {.1, .1, .1}, {1. / 6 + .1, 1. / 6 + .1}}));
  EXPECT_WEIGHTS(report, xray::intended::per_rank_mean(report.targets(), report.split()));
  EXPECT_NE(cause_of(report), "pass");
}

TEST(MeasureDdp, ReadsAnOptimizerStepInBfloat16OnAGivenSplit) {
  const auto step = [](Probe& model, const Sequences& all, Rank& rank,
                       torch::optim::Optimizer& optimizer) {
    steps::token_mean(model, all, rank);
    optimizer.step();
    optimizer.zero_grad();
  };
  const xray::Report report = xray::measure_ddp(step, {4, 9, 3}, {.split = {{{1}}, {{2, 0}}}},
                                                {.autocast = torch::kBFloat16});
  EXPECT_TOKEN_MEAN(report);
  EXPECT_EQ(report.split(), (xray::Split{{{1}}, {{2}, {0}}}));
}

TEST(MeasureDdp, ARankThatSkipsItsOptimizerStepNeverPasses) {
  const auto step = [](Probe& model, const Sequences& all, Rank& rank,
                       torch::optim::Optimizer& optimizer) {
    steps::token_mean(model, all, rank);
    if (rank.index() == 0) optimizer.step();
  };
  EXPECT_EQ(cause_of(xray::measure_ddp(step)), "gradient-never-applied");
}

TEST(MeasureDdp, NoSyncMakesNoCollectiveCall) {
  const auto step = [](Probe& model, const Sequences& all, Rank& rank) {
    xray::Ddp ddp(model, rank);
    {
      const auto guard = ddp.no_sync();
      (loss_sum(ddp, all[rank.index()]) * 2 / targets_in(all)).backward();
    }
    EXPECT_EQ(xray::detail::collective_calls(rank), 0);
    (loss_sum(ddp, all[2 + rank.index()]) * 2 / targets_in(all)).backward();
    EXPECT_GT(xray::detail::collective_calls(rank), 0);
  };
  EXPECT_TOKEN_MEAN(xray::measure_ddp(step, {300, 20, 7, 900}));
}

TEST(MeasureDdp, AHeadThatIsLeftOutOfTheReductionFails) {
  const auto step = [](Probe& model, const Sequences& all, Rank& rank) {
    (loss_sum(model, all[rank.index()]) / targets_in(all)).backward();
    for (const auto& parameter : model.parameters()) {
      if (!parameter.grad().defined() || parameter.is_same(model.head_weight())) continue;
      std::vector<torch::Tensor> gradient{parameter.grad()};
      rank.group().allreduce(gradient)->wait();
    }
  };
  EXPECT_EQ(cause_of(xray::measure_ddp(step, {4, 9})), "ranks-disagree");
}

TEST(MeasureDdp, ARankThatSkipsItsBackwardPassIsOutOfStep) {
  const auto step = [](Probe& model, const Sequences& all, Rank& rank) {
    xray::Ddp ddp(model, rank);
    if (all[rank.index()].size() > 1) loss_sum(ddp, all[rank.index()]).backward();
  };
  EXPECT_THAT(([&] { xray::measure_ddp(step, {4, 1}); }),
              testing::ThrowsMessage<xray::RankFailure>(
                  HasSubstr("rank 1 of 2 finished after 0 collective calls")));
}

TEST(MeasureDdp, CollectiveCallsOfDifferentSizesNeverGiveAReport) {
  const auto step = [](Probe& model, const Sequences& all, Rank& rank) {
    xray::Ddp ddp(model, rank);
    if (rank.index() == 1) rank.sum(0);
    loss_sum(ddp, all[rank.index()]).backward();
  };
  EXPECT_THAT([&] { xray::measure_ddp(step); },
              testing::ThrowsMessage<xray::RankFailure>(HasSubstr("same collective calls")));
}

TEST(MeasureDdp, RefusesBadInputBeforeAnyProcessStarts) {
  const auto children = [] {
    rusage usage{};
    getrusage(RUSAGE_CHILDREN, &usage);
    return usage.ru_minflt;
  };
  const auto before = children();
  const auto refused = [](const xray::Lengths& lengths, const xray::Ranks& ranks,
                          const xray::Options& options, const char* part) {
    EXPECT_THAT([&] { xray::measure_ddp(steps::token_mean, lengths, ranks, options); },
                testing::ThrowsMessage<std::invalid_argument>(HasSubstr(part)));
  };
  refused({3, 4}, {.world = 0}, {}, "measure_ddp: the world size must be from 1 to 64");
  refused({3, 4}, {.world = 65}, {}, "but is 65");
  refused({3, 4}, {.split = {{{0}}, {{2}}}}, {}, "names sequence 2");
  refused({3, 0}, {}, {}, "lengths[1] is 0");
  refused({3, 4}, {}, {.temperature = 0}, "temperature");
  refused({3, 4}, {}, {.tolerance = -1}, "tolerance");
  EXPECT_EQ(children(), before);
}

}  // namespace
