#include "xray/ranks/merge_ranks.hpp"

#include <gmock/gmock.h>

#include "xray/ranks/shards.hpp"
#include "xray/readout/readout.hpp"
#include "xray/report/reading_causes.hpp"

namespace {

using namespace xray;
using namespace xray::detail;
using testing::AllOf;
using testing::Contains;
using testing::HasSubstr;

Batch batch_of(const std::vector<int64_t>& lengths, uint64_t seed = 0) {
  return make_batch(make_layout("test", lengths, {.seed = seed}));
}

/// Two sequences with 1 and 3 targets, one on each of two ranks.
class MergeRanks : public testing::Test {
 protected:
  Reading rank(int sequence, double first, double second) const {
    Reading reading = blank_reading(batch);
    reading.weights = {{first}, {second, second, second}};
    reading.rounding = {0, 0};
    reading.tolerance = 1e-9;
    reading.gradient_norm = 1;
    reading.split = {{{sequence}}};
    reading.pass_positions = {batch.layout.lengths[sequence]};
    return reading;
  }

  Report merged(const Reading& first, const Reading& second) const {
    return merge_ranks("test", {rank_part(first, batch, {}, "DDP"), rank_part(second, batch)});
  }

  std::string cause(const Reading& first, const Reading& second) const {
    const Verdict verdict = check_token_mean(merged(first, second));
    return verdict.passed() ? "pass" : verdict.causes.at(0).id;
  }

  const Batch batch = batch_of({2, 4});
  const Reading right = rank(0, .25, .25);
};

TEST_F(MergeRanks, RanksThatAgreeGiveTheirWeightsAndTheSplit) {
  const Report report = merged(right, rank(1, .25, .25));
  EXPECT_TRUE(check_token_mean(report).passed());
  EXPECT_EQ(report.split(), (Split{{{0}}, {{1}}}));
  EXPECT_THAT(report.notes(), Contains("Read on 2 ranks, under DDP."));
}

TEST_F(MergeRanks, ARightFirstRankDoesNotHideAnother) {
  EXPECT_EQ(cause(right, rank(1, .25, .25 * (1 + 5e-10))), "pass");
  EXPECT_EQ(cause(right, rank(1, .25, .25 * (1 + 2e-9))), "ranks-disagree");
  EXPECT_THAT(check_token_mean(merged(right, rank(1, .25, .5))).message,
              HasSubstr("sequence 1 has w·N = 1 on rank 0 and 2 on rank 1"));

  Reading other = rank(1, .25, .25);
  other.gradient_norm = 2;
  EXPECT_EQ(cause(right, other), "ranks-disagree");

  other = rank(1, .25, .25);
  other.residual = 0.5;
  other.residual_causes = {{"stale", "", ""}};
  EXPECT_EQ(cause(right, other), "stale");

  other = rank(1, .25, .25);
  other.findings = {reading_cause::several_updates(2)};
  EXPECT_EQ(cause(right, other), "several-updates");
}

TEST_F(MergeRanks, AnEmptyRankThatHalvesEveryWeightIsNamed) {
  const auto verdict = [&](double weight) {
    Reading full = rank(0, weight, weight);
    full.gradient_norm = 3 * weight;
    Reading empty = full;
    full.split = {{{0, 1}}};
    empty.split = {{{}}};
    return check_token_mean(merged(full, empty));
  };
  EXPECT_TRUE(verdict(.25).passed());
  EXPECT_THAT(verdict(.125).message, HasSubstr("also counts rank 1 with no targets"));
  EXPECT_EQ(verdict(.5).causes.at(0).id, "world-factor");
}

TEST_F(MergeRanks, RanksThatKeepOnlyTheirOwnSequencesNeverReduced) {
  EXPECT_EQ(cause(rank(0, .5, 0), rank(1, 0, .5)), "never-reduced");
  EXPECT_EQ(cause(rank(0, .5, .1), rank(1, 0, .5)), "ranks-disagree");
}

TEST_F(MergeRanks, UnreducedWeightsAreNotBlamedOnTheNormaliserToo) {
  EXPECT_EQ(check_token_mean(merged(rank(0, .5, 0), rank(1, 0, .5))).causes.size(), 1);
}

TEST_F(MergeRanks, AnUpdateThatMayDifferFromTheGradientGivesNoReading) {
  using enum Stepped;
  const auto outcome = [&](bool reduced, Stepped first, Stepped second) {
    const Verdict verdict = check_token_mean(merge_ranks(
        "test", {rank_part(reduced ? right : rank(0, .5, 0), batch, {}, "", first),
                 rank_part(reduced ? rank(1, .25, .25) : rank(1, 0, .5), batch, {}, "", second)}));
    return std::pair(verdict.outcome, verdict.passed() ? "" : verdict.causes[0].id);
  };
  using testing::Pair;
  EXPECT_THAT(outcome(true, alone, alone), Pair(Outcome::pass, ""));
  EXPECT_THAT(outcome(true, with_collectives, with_collectives), Pair(Outcome::pass, ""));
  EXPECT_THAT(outcome(true, alone, no), Pair(Outcome::no_reading, "rank-without-update"));
  EXPECT_THAT(outcome(false, alone, alone), Pair(Outcome::fail, "never-reduced"));
  EXPECT_THAT(outcome(false, with_collectives, with_collectives),
              Pair(Outcome::no_reading, "reduced-in-optimizer"));
}

TEST_F(MergeRanks, ARankWithoutAGradientDisagreesWithOneThatHasIt) {
  Reading idle = without_reading(right, reading_cause::no_gradient());
  idle.split = {};
  idle.pass_positions = {};
  EXPECT_EQ(cause(idle, rank(1, 0, .5)), "never-reduced");
  EXPECT_EQ(merged(idle, rank(1, .25, .25)).split(), (Split{{}, {{1}}}));
  EXPECT_EQ(cause(idle, idle), "no-gradient");
}

TEST_F(MergeRanks, ASpoiltRankSpoilsTheReading) {
  const Verdict verdict =
      check_token_mean(merged(right, without_reading(right, reading_cause::not_finite())));
  EXPECT_EQ(verdict.outcome, Outcome::no_reading);
  EXPECT_THAT(verdict.message, AllOf(HasSubstr("on rank 1"), HasSubstr("NaN")));
}

TEST_F(MergeRanks, TheSameDataOnEveryRankCannotShowAMissingReduction) {
  Reading both = right;
  both.split = {{{0, 1}}};
  EXPECT_THAT(merged(both, both).reading().blind_spots, Contains(HasSubstr("never reduced")));
  EXPECT_THAT(merged(right, rank(1, .25, .25)).reading().blind_spots, testing::IsEmpty());
}

TEST_F(MergeRanks, RefusesRanksThatMeasuredDifferentBatches) {
  const std::vector parts{rank_part(right, batch), rank_part(right, batch_of({2, 4}, 1))};
  EXPECT_THAT([&] { merge_ranks("test", parts); },
              testing::ThrowsMessage<std::invalid_argument>(HasSubstr("rank 1 measured another")));
}

/// Rank 0 is fed the first `cut` + `overlap` tokens of each sequence, and rank 1 those from `cut`.
std::vector<Rival> rivals_of_cut(const Batch& batch, int cut, int overlap) {
  std::vector<int64_t> first;
  std::vector<int64_t> second;
  for (const auto& ids : batch.sequences) {
    first.insert(first.end(), ids.begin(), ids.begin() + cut + overlap);
    second.insert(second.end(), ids.begin() + cut, ids.end());
  }
  const TokenFinder finder(batch);
  return shard_rivals(blank_reading(batch), {{finder.find(first)}, {finder.find(second)}});
}

TEST(Shards, EachDividesByItsOwnCountWhetherOrNotIdsAreReused) {
  for (const int length : {6, 60, 700}) {
    const Batch batch = batch_of(std::vector<int64_t>(8, length));
    Weights expected(8, std::vector(length - 1, 1. / 2 / (8 * (length - 4))));
    for (auto& row : expected) std::fill_n(row.begin(), 3, 1. / 2 / (8 * 3));
    for (const int overlap : {0, 1}) {
      const auto rivals = rivals_of_cut(batch, 3, overlap);
      ASSERT_EQ(rivals.size(), 1);
      EXPECT_EQ(rivals[0].weights, expected) << length << " " << overlap;
    }
  }
}

TEST(Shards, WholeSequencesAreNoShards) {
  const Batch batch = batch_of({300, 5, 200});
  const TokenFinder finder(batch);
  std::vector<std::vector<Fed>> fed;
  for (auto ids : batch.sequences) {
    ids.resize(400, kPadId);
    fed.push_back({finder.find(ids)});
  }
  EXPECT_THAT(shard_rivals(blank_reading(batch), fed), testing::IsEmpty());
}

}  // namespace
