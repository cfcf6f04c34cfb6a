#include "xray/tracing/tracer.hpp"

#include <rapidcheck.h>

#include <cmath>
#include <numeric>
#include <set>

#include "tests/intended/refusal.hpp"
#include "xray/tracing/sequence_finder.hpp"

namespace xray::detail {
namespace {

using Pairs = std::set<std::pair<int, int>>;

Batch batch_of(const std::vector<int64_t>& lengths, const DeclaredData& data = {}) {
  return make_batch(make_layout("measure", lengths, data));
}

Pairs intended_pairs(const Batch& batch) {
  Pairs pairs;
  for (const auto [input, target] : batch.pairs) pairs.emplace(input, target);
  return pairs;
}

std::vector<int64_t> some_lengths() {
  const int longest = *rc::gen::element(3, 12, 90, 700);
  auto lengths = *rc::gen::container<std::vector<int64_t>>(
      *rc::gen::inRange(1, 150), rc::gen::resize(100, rc::gen::inRange<int64_t>(1, longest)));
  lengths.push_back(2);
  return lengths;
}

TEST(Tracer, EveryPairIsUniqueAndNoTargetIsReserved) {
  EXPECT_TRUE(rc::check([] {
    const auto lengths = some_lengths();
    const Batch batch = batch_of(lengths, {.seed = *rc::gen::arbitrary<uint64_t>()});
    const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    RC_ASSERT(std::ssize(batch.pairs) == tokens - std::ssize(lengths));
    RC_ASSERT(intended_pairs(batch).size() == batch.pairs.size());
    bool in_range = true;
    for (size_t i = 0; i < lengths.size(); ++i) {
      RC_ASSERT(std::ssize(batch.sequences[i]) == lengths[i]);
      for (const int64_t id : batch.sequences[i]) {
        in_range &= id >= kReservedIds + kNeverTargets && id < batch.vocab;
      }
    }
    RC_ASSERT(in_range);
  }));
}

TEST(Tracer, LabelMistakesLandOffTheIntendedPairs) {
  EXPECT_TRUE(rc::check([] {
    const Batch batch = batch_of(some_lengths(), {.seed = *rc::gen::arbitrary<uint64_t>()});
    const Pairs pairs = intended_pairs(batch);
    std::set<int> inputs;
    for (const auto [input, target] : batch.pairs) inputs.insert(input);
    int collisions = 0;
    for (const auto& ids : batch.sequences) {
      for (size_t t = 0; t < ids.size(); ++t) {
        collisions += pairs.contains({ids[t], ids[t]});
        collisions += t + 2 < ids.size() && pairs.contains({ids[t], ids[t + 2]});
      }
      collisions += inputs.contains(ids.back());
    }
    RC_ASSERT(collisions == 0);
  }));
}

TEST(Tracer, PairsStayUniqueBesideAddedTokens) {
  EXPECT_TRUE(rc::check([] {
    const Batch batch = batch_of(some_lengths(), {.adds_bos = *rc::gen::arbitrary<bool>(),
                                                  .adds_eos = *rc::gen::arbitrary<bool>()});
    RC_ASSERT(intended_pairs(batch).size() == batch.pairs.size());
  }));
}

TEST(Tracer, IdsAreUniqueUpTo240Tokens) {
  const Batch small = batch_of({100, 140});
  EXPECT_EQ(std::set(small.layout.slots.begin(), small.layout.slots.end()).size(), 240);
  EXPECT_TRUE(small.unique_ids);
  EXPECT_FALSE(batch_of({100, 141}).unique_ids);
}

TEST(Tracer, TheVocabularyGrowsAsTheRootOfTheTokens) {
  // Each of the 16 sequences has one input id of its own besides.
  EXPECT_LT(batch_of(std::vector<int64_t>(16, 6250)).vocab, 1.1 * std::sqrt(2e5) + 16);
  EXPECT_LT(batch_of(std::vector<int64_t>(10'000, 10)).vocab, 1.3 * std::sqrt(2e5));
}

TEST(Tracer, TheSeedChoosesTheIds) {
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{5, 9}, {500, 90}}) {
    EXPECT_EQ(batch_of(lengths, {.seed = 3}).sequences, batch_of(lengths, {.seed = 3}).sequences);
    EXPECT_NE(batch_of(lengths, {.seed = 3}).sequences, batch_of(lengths, {.seed = 4}).sequences);
  }
}

TEST(Layout, DeclarationsChangeTheTargets) {
  using Counts = std::vector<int>;
  EXPECT_EQ(batch_of({5, 3, 1}).targets, (Counts{4, 2, 0}));
  EXPECT_EQ(batch_of({5, 3}, {.prompts = {2, 3}}).targets, (Counts{3, 0}));
  EXPECT_EQ(batch_of({5, 3}, {.adds_bos = true}).targets, (Counts{5, 3}));
  EXPECT_EQ(batch_of({5, 3}, {.prompts = {2, 1}, .adds_bos = true, .adds_eos = true}).targets,
            (Counts{4, 3}));
  EXPECT_EQ(batch_of({5, 3}, {.boundary_targets = {0}}).targets, (Counts{5, 2}));
  EXPECT_EQ(batch_of({5, 3}, {.ends_with_eos = true}).sequences[1].back(), kEosId);
}

TEST(Layout, RefusesBadInput) {
  EXPECT_REFUSED("measure: ", batch_of({}));
  EXPECT_REFUSED("lengths[1] is 0", batch_of({5, 0}));
  EXPECT_REFUSED("lengths[0] is -2", batch_of({-2}));
  EXPECT_REFUSED("no target", batch_of({1, 1}));
  EXPECT_REFUSED("no target", batch_of({3}, {.prompts = {3}}));
  EXPECT_REFUSED("4,194,304", batch_of({kMaxTokens, 1}));
  EXPECT_REFUSED("4,194,304", batch_of({INT64_MAX, INT64_MAX, 4}));
  EXPECT_REFUSED("prompts", batch_of({5, 3}, {.prompts = {2}}));
  EXPECT_REFUSED("prompts", batch_of({5, 3}, {.prompts = {2, 4}}));
  EXPECT_REFUSED("eos_id", batch_of({5, 3}, {.adds_eos = true, .eos_id = 8}));
  EXPECT_REFUSED("boundary_targets", batch_of({5, 3}, {.boundary_targets = {1}}));
  EXPECT_EQ(make_layout("measure", {kMaxTokens}).lengths[0], kMaxTokens);
}

TEST(SequenceFinder, FindsSequencesHoweverTheyArePaddedOrPacked) {
  for (const std::vector<int64_t>& lengths : {std::vector<int64_t>{5, 2, 9}, {500, 2, 90}}) {
    const Batch batch = batch_of(lengths);
    std::vector<int64_t> ids{kPadId, kPadId};
    for (const int i : {2, 1, 2}) {
      ids.insert(ids.end(), batch.sequences[i].begin(), batch.sequences[i].end());
    }
    const SequenceFinder finder(batch);
    EXPECT_TRUE(finder.complete());
    EXPECT_EQ(finder.find(ids), (std::vector{2, 1, 2}));
  }
}

}  // namespace
}  // namespace xray::detail
