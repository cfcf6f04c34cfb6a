#include <set>

#include "intended/policy_gradient_parts.hpp"
#include "intended/rows.hpp"
#include "tests/intended/refusal.hpp"
#include "tests/xray/samples/staged_samples.hpp"

namespace {

using namespace xray;
using namespace xray::detail;
using namespace xray::intended;
using testing::Contains;
using testing::Each;
using testing::HasSubstr;

TEST(Samples, RowsOfAGroupShareTheirPromptAndEndWithEos) {
  const Staged staged(
      rollout_groups({}, {.lengths = {{3, 1, 2}, {4, 2}}, .prompts = {5, 1}, .truncated = {3}}));
  const auto& rows = staged.measurement.samples();
  EXPECT_EQ(staged.batch.targets, (std::vector{3, 1, 2, 4, 2}));
  EXPECT_EQ(rows[0].prompt.size(), 5);
  EXPECT_EQ(rows[2].prompt, rows[0].prompt);
  EXPECT_EQ(rows[4].prompt, rows[3].prompt);
  EXPECT_NE(rows[3].prompt[0], rows[0].prompt[0]);
  for (size_t i = 0; i < rows.size(); ++i) {
    EXPECT_EQ(rows[i].ids(), staged.batch.sequences[i]);
    EXPECT_EQ(rows[i].truncated, i == 1 || i == 3);
    EXPECT_EQ(rows[i].completion.back() != kEosId, rows[i].truncated);
  }
}

TEST(Samples, NoDefaultRewardIsItsGroupsMean) {
  for (const int size : {2, 3, 4, 5, 64}) {
    const Staged staged(rollout_groups({}, {.lengths = std::vector(5, std::vector(size, 2))}));
    EXPECT_THAT(advantages({}, staged.rollouts.rewards, {size}), Each(testing::Ne(0)));
  }
}

TEST(Samples, RatiosFallOnBothSidesOfEachEdgeAndAwayFromIt) {
  const auto narrow =
      trl_grpo({.importance_sampling_level = "sequence", .epsilon = 3e-4, .epsilon_high = 4e-4});
  for (const auto& objective :
       {trl_grpo({.epsilon_high = 0.28, .delta = 2}), verl(), narrow, trl_rloo({.beta = 0})}) {
    for (const double temperature : {1.0, 0.7}) {
      SCOPED_TRACE(objective.name);
      const Staged staged(rollout_groups(objective, {.off_policy = true}), Precision::float32,
                          {.temperature = temperature});
      const Rollouts& rollouts = staged.rollouts;
      const auto advantage = row_advantages(objective, rollouts);
      const Weights log_ratios = difference(rollouts.log_probs, rollouts.old_log_probs);
      const Surrogate& clip = objective.surrogate;
      std::set<std::pair<bool, int>> seen;
      for (size_t i = 0; i < log_ratios.size(); ++i) {
        for (const double value : at_level(clip.level, log_ratios[i])) {
          const double ratio = std::exp(value);
          seen.emplace(advantage[i] > 0, (ratio > clip.low) + (ratio > clip.high));
          for (const double edge : clip_edges(clip)) {
            EXPECT_GT(std::abs(ratio - edge), std::min(0.02, std::abs(edge - 1) / 4));
          }
        }
      }
      EXPECT_EQ(seen.size(), 6) << "below, inside and above, for each sign of the advantage";
    }
  }
}

TEST(Samples, LongBatchesAreClippedInPartInEveryType) {
  for (const Precision type : {Precision::float32, Precision::float16, Precision::bfloat16}) {
    const Staged staged(
        rollout_groups({}, {.lengths = {{300, 41, 7, 150}, {90, 2, 500}}, .off_policy = true}),
        type);
    const Weights weights = policy_gradient({}, staged.rollouts);
    EXPECT_THAT(weights[0], Contains(0.0));
    EXPECT_THAT(weights[0], Contains(testing::Ne(0.0)));
  }
}

TEST(Samples, MarginsHaveBothSignsAndPassTheHinge) {
  for (const double beta : {0.1, 0.5, 2.0}) {
    const Pairs pairs = Staged(preference_pairs({.beta = beta})).pairs();
    const Weights log_ratios = difference(pairs.log_probs, pairs.reference_log_probs);
    const std::vector expected{0.7, 1.3, -0.6, 0.25};
    for (size_t p = 0; p < expected.size(); ++p) {
      EXPECT_NEAR(beta * (sum(log_ratios[2 * p]) - sum(log_ratios[2 * p + 1])), expected[p], 1e-4);
    }
  }
}

TEST(Samples, APassNamesWhatTheBatchCannotShow) {
  const Staged staged(rollout_groups({}, {.lengths = {{3, 3}, {3, 3}}}));
  const Verdict verdict = staged.verdict_on(policy_gradient({}, staged.rollouts));
  EXPECT_TRUE(verdict.passed());
  EXPECT_THAT(verdict.blind_spots, Contains(HasSubstr("grpo")));
  EXPECT_THAT(verdict.blind_spots, Contains(HasSubstr("on policy")));
}

TEST(Samples, BnpoHasNoReadingWithoutItsMicrobatches) {
  const auto bnpo = trl_grpo({.loss_type = "bnpo"});
  const Split split = microbatches(8, 2);
  const Staged staged(rollout_groups(bnpo));
  const Weights weights = policy_gradient(bnpo, staged.rollouts, split);
  EXPECT_EQ(staged.verdict_on(weights, {{{0, 4}}}).causes.at(0).id, "split-unknown");
  EXPECT_TRUE(Staged(rollout_groups(bnpo, {.split = split})).verdict_on(weights).passed());
}

TEST(Samples, ARowThatTheStepDropsIsStillIntended) {
  const Staged staged(rollout_groups({}));
  const Split dropped{{{0, 1, 2, 3}, {4, 5, 6}}};
  EXPECT_EQ(staged.verdict_on(policy_gradient({}, staged.rollouts, dropped), dropped).outcome,
            Outcome::fail);
}

TEST(Samples, RefuseBadInput) {
  EXPECT_REFUSED("group of one", rollout_groups({}, {.lengths = {{3, 4}, {5}}}));
  EXPECT_REFUSED("as many rewards", rollout_groups({}, {.lengths = {{3, 4}}, .rewards = {{1}}}));
  EXPECT_REFUSED("2 groups of lengths but 1", rollout_groups({}, {.rewards = {{1, 0}}}));
  EXPECT_REFUSED("truncated names row 8", rollout_groups({}, {.truncated = {8}}));
  EXPECT_REFUSED("3 prompt lengths", rollout_groups({}, {.prompts = {1, 2, 3}}));
  EXPECT_REFUSED("4,194,304", rollout_groups({}, {.lengths = {{2'000'000'000, 2'000'000'000}}}));
  EXPECT_REFUSED("clip edge", rollout_groups(trl_grpo({.epsilon = 0})));
  EXPECT_REFUSED("1 chosen but 4 rejected", preference_pairs({}, {.chosen = {3}}));
  EXPECT_REFUSED("The known ones", preference_pairs({.loss_type = {"dpo"}}));
  EXPECT_REFUSED("at least 1 token", completions({.lengths = {0}}));
  EXPECT_REFUSED("1 labels", unpaired_preferences({}, {.desirable = {true}}));
  EXPECT_REFUSED("sets its own prompts",
                 completions().sample_objective()->layout({.adds_eos = true}));
  EXPECT_REFUSED("plain log-probabilities",
                 Staged(preference_pairs({}), Precision::float64, {.z_loss = 1}));
}

}  // namespace
