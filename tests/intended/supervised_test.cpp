#include <gmock/gmock.h>

#include "tests/intended/vectors.hpp"

namespace {

using namespace xray::intended;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using vectors::expect_close;

xray::Weights evaluate(const nlohmann::json& inputs) {
  std::vector<int> targets;
  for (const auto& row : inputs.at("logp")) targets.push_back(row.size());
  const std::string kind = inputs.at("kind");
  if (kind == "token_mean") return token_mean(targets);
  if (kind == "sequence_mean") return sequence_mean(targets, inputs.at("count_empty"));
  if (kind == "token_sum") return token_sum(targets);
  if (kind == "fixed_denominator") return fixed_denominator(targets, inputs.at("denominator"));
  if (kind == "dft") return dft(inputs.at("logp"));
  if (kind == "microbatch_mean") return mean_of_microbatch_means(targets, inputs.at("split"));
  if (kind == "rank_mean") return per_rank_mean(targets, inputs.at("split"));
  return with_multiplicity(targets, inputs.at("copies"));
}

TEST(Supervised, ReproducesTheWorkedExamples) {
  const auto examples = vectors::of_family("supervised");
  ASSERT_EQ(examples.size(), 10);
  for (const auto& example : examples) {
    SCOPED_TRACE(example.at("name").get<std::string>());
    expect_close(evaluate(example.at("inputs")), example.at("expected").at("weights"));
  }
}

TEST(Supervised, PromptsAndFirstTokensAreNotTargets) {
  EXPECT_THAT(target_counts({5, 1, 3}), ElementsAre(4, 0, 2));
  EXPECT_THAT(target_counts({5, 4, 3, 3}, {2, 0, 1, 3}), ElementsAre(3, 3, 2, 0));
}

TEST(Supervised, FirstMicrobatchKeepsItsShareOfTheTokenMean) {
  expect_close(first_microbatch_only({1, 2, 1}, microbatches(3, 2)), {{0.25}, {0.25, 0.25}, {0}});
}

TEST(Supervised, MaskedEosLeavesTheCountAndSparesEmptyRows) {
  expect_close(labels_equal_to_pad_masked({3, 0, 1}), {{0.5, 0.5, 0}, {}, {0}});
}

TEST(Supervised, AnEmptyGroupStillCountsInTheAverage) {
  expect_close(mean_of_microbatch_means({2, 0}, microbatches(2, 1)), {{0.25, 0.25}, {}});
  expect_close(per_rank_mean({2, 0}, {{{0}}, {{1}}}), {{0.25, 0.25}, {}});
}

TEST(Supervised, CopiesInASplitAddUp) {
  expect_close(per_rank_mean({1, 1}, {{{0, 1}}, {{0}}}), {{0.75}, {0.25}});
}

TEST(Supervised, RefusesBadInputAndNamesTheCause) {
  const auto says = [](const char* part) {
    return ThrowsMessage<std::invalid_argument>(HasSubstr(part));
  };
  EXPECT_THAT([] { token_mean({0, 0}); }, says("no target at all"));
  EXPECT_THAT([] { token_sum({2, -1}); }, says("targets[1] is -1"));
  EXPECT_THAT([] { target_counts({2, 0}); }, says("lengths[1] is 0"));
  EXPECT_THAT([] { target_counts({2}, {3}); }, says("prompts[0] is 3"));
  EXPECT_THAT([] { target_counts({2}, {1, 1}); }, says("1 lengths but 2 prompts"));
  EXPECT_THAT([] { fixed_denominator({2}, 0); }, says("must be positive"));
  EXPECT_THAT([] { per_rank_mean({2}, {{{1}}}); }, says("names sequence 1"));
  EXPECT_THAT([] { mean_of_microbatch_means({2}, {}); }, says("no micro-batch"));
  EXPECT_THAT([] { labels_equal_to_pad_masked({1, 1}); }, says("none is left"));
  EXPECT_THAT([] { with_multiplicity({1, 0}, {0, 1}); }, says("is seen at all"));
  EXPECT_THAT([] { microbatches(4, 0); }, says("at least 1"));
}

}  // namespace
