// How the presets follow a release. tests/python/objectives compares them with the libraries' code.
#include "token_xray/presets.hpp"

#include "tests/intended/refusal.hpp"
#include "tests/intended/vectors.hpp"
#include "token_xray/preference.hpp"

namespace {

using namespace xray::intended;
using vectors::expect_close;
using xray::Weights;

TEST(Release, AnUnknownOneFollowsTheNearestKnownOneBelowIt) {
  struct Case {
    const char* asked;
    const char* followed;
    bool known;
  };
  for (const auto& [asked, followed, known] : std::vector<Case>{{"", "1.20.0", true},
                                                                {"1.9", "1.9.0", true},
                                                                {"v1_9", "1.9.0", true},
                                                                {"1.12.0+cpu", "1.12.0", true},
                                                                {"1.12.0.dev0", "1.12.0", false},
                                                                {"1.18.0", "1.17.1", false},
                                                                {"1.20.1", "1.20.0", false},
                                                                {"2.0rc1", "1.20.0", false},
                                                                {"0.29.1", "1.0.0", false}}) {
    const Source source = trl_rloo({.version = asked}).source;
    EXPECT_EQ(source.version, followed) << asked;
    EXPECT_EQ(source.unknown_version, known ? "" : asked);
  }
  EXPECT_EQ(verl({.version = "0.10.0"}).source.version, "0.9.1");
  for (const char* bad : {"2", "main", "v", "1.", "1.-2", "99999999999.1"}) {
    EXPECT_REFUSED("is no release of TRL", trl_grpo({.version = bad}));
  }
}

/// Advantages of 1 and -1 when they are not scaled, and the same three ratios in each row.
Rollouts with_ratios(double a, double b, double c) {
  const std::vector row{std::log(a), std::log(b), std::log(c)};
  return {.log_probs = {row, row}, .old_log_probs = Weights(2, {0, 0, 0}), .rewards = {2, 0}};
}

TEST(Presets, ADeltaInsideTheClipRangeStopsOnlyPositiveAdvantagesEarly) {
  expect_close(policy_gradient(trl_grpo({.scale_rewards = "none", .delta = 1.1}),
                               with_ratios(1.05, 1.15, 1.25)),
               {{1.05 / 6, 0, 0}, {-1.05 / 6, -1.15 / 6, 0}});
}

TEST(Presets, VerlsClipRatioActsOnlyOnASideWithoutItsOwn) {
  const PolicyGradient idle = verl({.clip_ratio = 0.3});
  EXPECT_EQ(idle.surrogate.high, 1.2);
  EXPECT_THAT(idle.source.notes, testing::ElementsAre(testing::HasSubstr("has no effect")));
  const Surrogate upper = verl({.clip_ratio = 0.3, .clip_ratio_high = std::nullopt}).surrogate;
  EXPECT_EQ(upper.low, 0.8);
  EXPECT_EQ(upper.high, 1.3);
}

TEST(Presets, UseKlLossDecidesWhetherTheCoefficientActs) {
  EXPECT_EQ(verl().kl.beta, 0);
  EXPECT_EQ(verl({.use_kl_loss = true}).kl.beta, 0.001);
  EXPECT_EQ(verl({.use_kl_loss = false, .kl_loss_coef = 0.5}).kl.beta, 0);
  EXPECT_EQ(verl({.kl_loss_coef = 0.5}).kl.beta, 0.5);
}

TEST(Presets, RlooClipsTheWeightedRewardBeforeItTakesOffTheKlTerm) {
  const auto objective = trl_rloo({.beta = 1, .reward_weights = {2}, .reward_clip_range = {-1, 3}});
  // The rewards become 3 - 1 and 2 - 0.5.
  expect_close(policy_gradient(objective, {.log_probs = {{-1}, {-1}},
                                           .reference_log_probs = {{-2}, {-1.5}},
                                           .rewards = {5, 1}}),
               {{0.25}, {-0.25}});
}

TEST(Presets, AMissingRewardIsZeroBeforeTrl16) {
  const auto weights = [](const char* version) {
    return policy_gradient(trl_grpo({.scale_rewards = "none", .version = version}),
                           {.log_probs = {{-1}, {-1}, {-1}}, .rewards = {6, 3, NAN}});
  };
  expect_close(weights("1.5.1"), {{1}, {0}, {-1}});
  expect_close(weights("1.6.0"), {{0.5}, {-0.5}, {0}});
}

TEST(Presets, MaskedTokensCountBeforeTrl19UnlessFaultsAreLeftOut) {
  const auto first = [](const char* version, bool known_faults) {
    const auto objective = trl_grpo({.scale_rewards = "none",
                                     .mask_truncated_completions = true,
                                     .version = version,
                                     .known_faults = known_faults});
    return policy_gradient(
        objective,
        {.log_probs = {{-1}, {-1, -1, -1}}, .rewards = {2, 0}, .truncated = {false, true}})[0][0];
  };
  EXPECT_EQ(first("1.8.0", true), 0.25);
  EXPECT_EQ(first("1.8.0", false), 1);
  EXPECT_EQ(first("1.9.0", true), 1);
}

TEST(Presets, RefuseByNameWhatHasNoClosedForm) {
  EXPECT_REFUSED("top_entropy_quantile is set", trl_grpo({.top_entropy_quantile = 0.2}));
  EXPECT_REFUSED("off_policy_mask_threshold is set", trl_grpo({.off_policy_mask_threshold = 0.5}));
  EXPECT_REFUSED("entropy_coef is set", trl_grpo({.entropy_coef = 0.1}));
  EXPECT_REFUSED("use_adaptive_entropy is set", trl_grpo({.use_adaptive_entropy = true}));
  EXPECT_REFUSED("vllm_importance_sampling_correction is set", trl_grpo({.use_vllm = true}));
  EXPECT_REFUSED("multi_objective_aggregation is set",
                 trl_grpo({.multi_objective_aggregation = "normalize_then_sum"}));
  EXPECT_REFUSED("reward_weights has 2", trl_rloo({.reward_weights = {1, 2}}));
  EXPECT_REFUSED("reward_clip_range must be", trl_rloo({.reward_clip_range = {2, 1}}));
  EXPECT_REFUSED("use_weighting is set", preference({.use_weighting = true}, {}));
  EXPECT_REFUSED("entropy_coeff is set", verl({.entropy_coeff = 0.01}));
  EXPECT_REFUSED("use_pf_ppo is set", verl({.use_pf_ppo = true}));
  EXPECT_REFUSED("rollout_correction is set",
                 verl({.rollout_correction = {.rollout_is = "token"}}));
  EXPECT_REFUSED("loss_mode \"geo_mean\"", verl({.loss_mode = "geo_mean"}));
  EXPECT_REFUSED("adv_estimator \"gae\"", verl({.adv_estimator = "gae"}));
  EXPECT_REFUSED("grpo_vectorized", verl({.adv_estimator = "grpo_vectorized", .version = "0.7.1"}));
  EXPECT_REFUSED("use_kl_in_reward is set", verl({.use_kl_loss = true, .use_kl_in_reward = true}));
  EXPECT_REFUSED("kl_penalty is set", verl({.use_kl_in_reward = true, .kl_penalty = "mse"}));
  EXPECT_REFUSED("kl_ctrl.type is set",
                 verl({.use_kl_in_reward = true, .kl_ctrl = {.type = "adaptive"}}));
}

}  // namespace
