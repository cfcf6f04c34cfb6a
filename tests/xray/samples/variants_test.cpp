// The diagnosis of preference and RL objectives, on made-up readings.
#include <gmock/gmock.h>

#include <cmath>

#include "tests/xray/samples/staged_samples.hpp"

namespace {

using namespace xray;
using namespace xray::detail;
using namespace xray::intended;
using testing::HasSubstr;

void expect_cause(const Verdict& verdict, const std::string& id, const std::string& words = "") {
  ASSERT_EQ(verdict.outcome, Outcome::fail) << id;
  EXPECT_EQ(verdict.causes.at(0).id, id) << verdict.message;
  EXPECT_THAT(verdict.causes.at(0).text, HasSubstr(words));
}

const Split kSplit{{{0, 4}, {1, 2}}, {{3, 7}, {5, 6}}};

Verdict judged(const PolicyGradient& meant, const PolicyGradient& real, double factor = 1,
               const Split& split = kSplit) {
  const Staged staged(rollout_groups(meant, {.truncated = {2}, .off_policy = true}));
  return staged.verdict_on(times(policy_gradient(real, staged.rollouts, split), factor), split);
}

PolicyGradient of(const std::string& type) {
  return trl_grpo({.loss_type = type, .max_completion_length = 16});
}

TEST(Variants, NameTheLossTypeThatFits) {
  for (const std::string meant : {"grpo", "bnpo", "dapo", "dr_grpo"}) {
    for (const std::string real : {"grpo", "bnpo", "dapo", "dr_grpo"}) {
      SCOPED_TRACE(meant);
      const Verdict verdict = judged(of(meant), of(real));
      if (real == meant) {
        EXPECT_TRUE(verdict.passed()) << verdict.message;
        EXPECT_THAT(verdict.blind_spots, testing::IsEmpty());
      } else {
        expect_cause(verdict, real == "dr_grpo" ? "loss-dr-grpo" : "loss-" + real,
                     "this is " + real);
      }
    }
  }
  expect_cause(judged(of("dapo"), of("bnpo")), "loss-bnpo",
               "this is bnpo per micro-batch, not dapo");
}

TEST(Variants, NameOtherNormalisers) {
  using enum Normaliser::Count;
  using enum Normaliser::Scope;
  expect_cause(judged({}, {.normaliser = {tokens, rank}}), "loss-per-rank");
  expect_cause(judged({}, {.normaliser = {one}}), "loss-token-sum");
  expect_cause(judged({}, {.normaliser = {rows}}), "loss-sequence-sum");
  expect_cause(judged(of("grpo"), {.normaliser = {rows_times_length, microbatch}}, 1,
                      {{{0, 1, 2, 3, 4}, {5, 6, 7}}}),
               "uneven-microbatches");
}

TEST(Variants, LeaveACommonFactorAsThat) {
  EXPECT_THAT(judged(of("dapo"), of("dapo"), 4).causes.at(0).text, HasSubstr("4 times too large"));
  for (const char* type : {"dapo", "dr_grpo"}) {
    EXPECT_THAT(judged(of(type), of(type), 0.25).causes.at(0).id, testing::Not(HasSubstr("loss-")));
  }
}

TEST(Variants, NameTheOtherPartThatDiffers) {
  const PolicyGradient meant =
      trl_grpo({.epsilon_high = 0.28, .beta = 0.1, .mask_truncated_completions = true});
  const auto with = [&](const std::function<void(PolicyGradient&)>& change) {
    PolicyGradient real = meant;
    change(real);
    return judged(meant, real);
  };
  expect_cause(with([](auto& o) { o.advantage.scale = Advantage::Scale::batch; }),
               "advantage-scale");
  expect_cause(with([](auto& o) { o.advantage.baseline = Advantage::Baseline::batch_mean; }),
               "advantage-baseline");
  expect_cause(with([](auto& o) { o.advantage.unbiased = false; }), "advantage-deviation");
  expect_cause(with([](auto& o) { o.advantage.epsilon = 1e-6; }), "advantage-epsilon");
  expect_cause(with([](auto& o) { o.surrogate.high = 1.2; }), "clip-range",
               "upper clip edge is near 1.2,");
  expect_cause(with([](auto& o) { o.surrogate = {.low = 0, .high = 1e9}; }), "clip-missing");
  expect_cause(with([](auto& o) { o.surrogate.delta = 3; }), "dual-clip");
  expect_cause(with([](auto& o) { o.surrogate.kind = Surrogate::Kind::constant; }),
               "ratio-ignored");
  expect_cause(with([](auto& o) { o.surrogate.kind = Surrogate::Kind::soft_gate; }), "surrogate");
  expect_cause(with([](auto& o) { o.surrogate.level = Surrogate::Level::sequence_mean; }),
               "ratio-level");
  expect_cause(with([](auto& o) { o.kl.beta = 0; }), "kl-missing");
  expect_cause(with([](auto& o) { o.kl.beta = -0.1; }), "kl-sign");
  expect_cause(with([](auto& o) { o.kl.estimator = KlTerm::Estimator::k3; }), "kl-estimator");
  expect_cause(with([](auto& o) { o.mask_truncated = false; }), "truncation-mask");
}

TEST(Variants, NameBothPartsInWhichGrpoDiffersFromDrGrpo) {
  const auto meant =
      trl_grpo({.loss_type = "dr_grpo", .scale_rewards = "none", .max_completion_length = 16});
  expect_cause(judged(meant, of("grpo")), "loss-grpo",
               "advantages are scaled by the group's deviation, which Dr. GRPO drops");
}

TEST(Variants, NameTheReleaseWhoseFormulaFits) {
  const auto cispo = [](const char* version, double epsilon) {
    return trl_grpo({.loss_type = "cispo", .epsilon = epsilon, .version = version});
  };
  expect_cause(judged(cispo("", 0.2), cispo("1.9.0", 0.2)), "other-release",
               "default cap is epsilon, here 0.2,");
  expect_cause(judged(cispo("", 0.25), cispo("1.9.0", 0.25)), "other-release", "here 0.25,");
  expect_cause(judged(cispo("1.9.0", 0.2), cispo("", 0.2)), "other-release", "TRL 1.20.0");
  const Verdict own = judged(cispo("1.9.0", 0.2), cispo("1.9.0", 0.2));
  EXPECT_TRUE(own.passed());
  EXPECT_THAT(own.message, HasSubstr("default cap is epsilon, here 0.2,"));

  const auto gspo = [](const char* version) {
    return verl({.loss_mode = "gspo", .version = version});
  };
  EXPECT_EQ(judged(gspo(""), gspo("0.8.0")).outcome, Outcome::fail);
  expect_cause(judged(gspo("0.8.0"), gspo("")), "loss-dapo");
}

TEST(Variants, AMismatchWithAnUnknownReleaseIsNoReading) {
  const auto future = trl_grpo({.version = "1.21.0"});
  const Verdict fits = judged(future, of("dapo"));
  EXPECT_TRUE(fits.passed());
  EXPECT_THAT(fits.message, HasSubstr("The losses of TRL 1.21.0 are not known"));
  const Verdict differs = judged(future, of("bnpo"));
  ASSERT_EQ(differs.outcome, Outcome::no_reading);
  EXPECT_EQ(differs.causes.at(0).id, "release-unknown");
  EXPECT_THAT(differs.message, HasSubstr("this is bnpo"));

  const Staged staged(preference_pairs({.version = "0.28.0"}));
  EXPECT_EQ(staged.verdict_on(preference({.beta = 0.5}, staged.pairs())).outcome,
            Outcome::no_reading);
}

TEST(Variants, TheDefaultBatchShowsEachSettingThatAStepIgnores) {
  const auto ignoring = [](const PolicyGradient& meant, const PolicyGradient& real) {
    const Staged staged(rollout_groups(meant));
    return staged.verdict_on(policy_gradient(real, staged.rollouts));
  };
  for (const auto& range : Weights{{-1, 1}, {0, 10}, {-INFINITY, 5}, {-5, INFINITY}}) {
    expect_cause(ignoring(trl_rloo({.reward_clip_range = range}), trl_rloo()), "reward-clip");
  }
  expect_cause(ignoring(trl_grpo({.mask_truncated_completions = true}), trl_grpo()),
               "truncation-mask");
  for (const double delta : {1.1, 1.2, 1.5}) {
    expect_cause(judged(trl_grpo({.delta = delta}), trl_grpo()), "dual-clip");
  }
}

TEST(Variants, NameThePreferenceLossThatFits) {
  const Staged staged(preference_pairs({}));
  const Pairs pairs = staged.pairs();
  const auto verdict = [&](const Preference& real) {
    return staged.verdict_on(preference(real, pairs));
  };
  EXPECT_THAT(verdict({}).blind_spots, testing::IsEmpty());
  expect_cause(verdict({.loss_type = {"ipo"}}), "preference-loss",
               "this is the ipo loss, not sigmoid");
  expect_cause(verdict({.loss_type = {"sigmoid", "sft"}}), "preference-loss", "sigmoid + sft");
  expect_cause(verdict({.beta = 0.5}), "preference-beta", "beta is 0.5, not 0.1");
  expect_cause(verdict({.f_divergence_type = "js_divergence"}), "f-divergence");
  expect_cause(staged.verdict_on(preference({}, {pairs.log_probs, pairs.log_probs})),
               "reference-is-policy");
  expect_cause(staged.verdict_on(preference({}, {pairs.log_probs, times(pairs.log_probs, 0)})),
               "reference-missing");
  // The chosen and the rejected rows of a micro-batch go through the model apart.
  expect_cause(staged.verdict_on(preference({}, pairs, {{{0, 1, 2}, {3}}}),
                                 {{{0, 2, 4}, {1, 3, 5}, {6}, {7}}}),
               "uneven-microbatches");
}

TEST(Variants, NameASettingThatAPreferenceLossIgnores) {
  const auto verdict = [](const Preference& meant, const Preference& real) {
    const Staged staged(preference_pairs(meant));
    return staged.verdict_on(preference(real, staged.pairs()));
  };
  expect_cause(verdict({.ld_alpha = 0.5}, {}), "length-discount");
  expect_cause(verdict({.loss_type = {"hinge", "ipo"}, .loss_weights = {1, 0.5}},
                       {.loss_type = {"hinge", "ipo"}}),
               "loss-weights");

  const Staged staged(
      unpaired_preferences({.baseline = 2}, {.lengths = {3, 4}, .desirable = {true, false}}));
  const auto [policy, reference, prompts] = staged.pairs();
  expect_cause(staged.verdict_on(kto({}, policy, reference, {true, false})), "kto-baseline");
}

}  // namespace
