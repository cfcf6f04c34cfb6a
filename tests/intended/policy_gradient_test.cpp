#include "tests/intended/refusal.hpp"
#include "tests/intended/vectors.hpp"
#include "token_xray/presets.hpp"

namespace {

using namespace xray::intended;
using nlohmann::json;
using vectors::expect_close;
using xray::Split;
using xray::Weights;

Rollouts rollouts_of(const json& inputs) {
  Rollouts rollouts{.log_probs = inputs.at("logp"),
                    .old_log_probs = inputs.at("old_logp"),
                    .reference_log_probs = inputs.value("ref_logp", Weights{}),
                    .group_sizes = {inputs.at("group_size").get<int>()},
                    .truncated = inputs.value("masked_truncated", std::vector<bool>{})};
  for (const auto& reward : inputs.at("rewards")) {
    rollouts.rewards.push_back(reward.is_null() ? NAN : reward.get<double>());
  }
  return rollouts;
}

PolicyGradient trl_of(const json& inputs) {
  if (inputs.at("loss_type") == "rloo") {
    return trl_rloo({.epsilon_high = inputs.at("eps_high").get<double>(),
                     .beta = inputs.at("beta"),
                     .normalize_advantages = inputs.value("normalize_advantages", false),
                     .mask_truncated_completions = true});
  }
  return trl_grpo({.loss_type = inputs.at("loss_type"),
                   .scale_rewards = inputs.at("advantage"),
                   .importance_sampling_level = inputs.value("level", "token"),
                   .epsilon_high = inputs.at("eps_high").get<double>(),
                   .delta = inputs.value("ratio_cap", double{INFINITY}),
                   .beta = inputs.value("beta", 0.0),
                   .use_bias_correction_kl = inputs.value("kl", "") == "k3_bias_corrected",
                   .max_completion_length = inputs.value("max_completion_length", 0),
                   .mask_truncated_completions = true,
                   .version = TrlVersion::v1_9});
}

PolicyGradient verl_of(const json& inputs) {
  return verl({.loss_mode = inputs.at("loss_type"),
               .loss_agg_mode = inputs.at("agg"),
               .loss_scale_factor = inputs.value("scale_factor", 0.0),
               .adv_estimator = inputs.at("advantage") == "group" ? "grpo" : "rloo",
               .clip_ratio_high = inputs.at("eps_high").get<double>(),
               .kl_loss_coef = inputs.value("beta", 0.0),
               .kl_loss_type = inputs.value("kl", "k3"),
               .version = "0.9.0"});
}

void expect_example(const json& example, const PolicyGradient& objective) {
  SCOPED_TRACE(example.at("name").get<std::string>());
  const json& inputs = example.at("inputs");
  Rollouts rollouts = rollouts_of(inputs);
  if (objective.kl.estimator != KlTerm::Estimator::in_reward || objective.kl.beta == 0) {
    expect_close({advantages(objective.advantage, rollouts.rewards, rollouts.group_sizes)},
                 {example.at("expected").at("advantages").get<std::vector<double>>()});
  }
  Split split = inputs.value("split", Split{});
  if (inputs.contains("generation_batch_tokens")) {
    // The example's 15 tokens, and a group of 25 that a later update trains.
    for (const int length : {8, 8, 9}) rollouts.log_probs.emplace_back(length);
    rollouts.old_log_probs.insert(rollouts.old_log_probs.end(), rollouts.log_probs.begin() + 6,
                                  rollouts.log_probs.end());
    rollouts.rewards.resize(9);
    split = microbatches(6, 6);
  }
  Weights weights = policy_gradient(objective, rollouts, split);
  weights.resize(6);
  expect_close(weights, example.at("expected").at("weights"));
}

TEST(PolicyGradient, ReproducesTheWorkedExamplesOfTrl) {
  const auto examples = vectors::of_family("trl");
  ASSERT_EQ(examples.size(), 33);
  for (const auto& example : examples) expect_example(example, trl_of(example.at("inputs")));
}

TEST(PolicyGradient, ReproducesTheWorkedExamplesOfVerl) {
  const auto examples = vectors::of_family("verl");
  ASSERT_EQ(examples.size(), 15);
  for (const auto& example : examples) expect_example(example, verl_of(example.at("inputs")));
}

/// On policy, with lengths 1, 2, 3, 4 and advantages 1, -1, 2, -2 when they are not scaled.
Rollouts small() {
  return {.log_probs = {{-1}, {-1, -1}, {-1, -1, -1}, {-1, -1, -1, -1}},
          .rewards = {2, 0, 4, 0},
          .group_sizes = {2}};
}

void expect_rows(const Weights& weights, const std::vector<double>& rows) {
  Weights expected;
  for (size_t i = 0; i < rows.size(); ++i) expected.emplace_back(i + 1, rows[i]);
  expect_close(weights, expected);
}

PolicyGradient unscaled(Normaliser normaliser) {
  return {.advantage = {.scale = Advantage::Scale::none}, .normaliser = normaliser};
}

TEST(PolicyGradient, EachScopeCutsTheUpdateItsOwnWay) {
  using enum Normaliser::Scope;
  const Split split{{{0}, {1, 2}}, {{3}}};
  const auto under = [&](Normaliser normaliser) {
    return policy_gradient(unscaled(normaliser), small(), split);
  };
  expect_rows(under({.scope = update}), {0.1, -0.1, 0.2, -0.2});
  expect_rows(under({.scope = rank}), {1. / 12, -1. / 12, 2. / 12, -2. / 8});
  expect_rows(under({.scope = microbatch}), {1. / 3, -1. / 15, 2. / 15, -2. / 12});
  expect_rows(under({.count = Normaliser::Count::rows_times_length, .scope = microbatch}),
              {1. / 3, -1. / 12, 2. / 18, -2. / 12});
}

TEST(PolicyGradient, DapoSharesOutTheGenerationBatchSinceTrl191) {
  const auto dapo = [](const char* version, const Split& split) {
    return policy_gradient(trl_grpo({.scale_rewards = "none", .version = version}), small(), split);
  };
  expect_rows(dapo(TrlVersion::v1_9, {{{0, 1}}}), {0.1, -0.1, 0, 0});
  expect_rows(dapo("1.9.1", {{{0, 1}}}), {0.2, -0.2, 0, 0});
  const Split twice{{{0, 1, 2, 3}, {0, 1, 2, 3}}};
  expect_rows(dapo(TrlVersion::v1_9, twice), {0.2, -0.2, 0.4, -0.4});
  expect_rows(dapo("1.9.1", twice), {0.1, -0.1, 0.2, -0.2});

  Rollouts two_batches = small();
  two_batches.generation_size = 2;
  expect_rows(policy_gradient(trl_grpo({.scale_rewards = "none"}), two_batches),
              {1. / 6, -1. / 6, 2. / 14, -2. / 14});
}

TEST(PolicyGradient, DefaultsFollowTheVersionOfTrl) {
  EXPECT_EQ(trl_grpo({.loss_type = "cispo", .version = TrlVersion::v1_9}).surrogate.high, 0.2);
  EXPECT_EQ(trl_grpo({.loss_type = "cispo"}).surrogate.high, 5);
  EXPECT_EQ(trl_grpo({.version = TrlVersion::v1_9}).kl.estimator, KlTerm::Estimator::k3);
  EXPECT_EQ(trl_grpo({.importance_sampling_level = "sequence"}).kl.estimator,
            KlTerm::Estimator::k3_times_ratio);
}

TEST(PolicyGradient, VerlLimitsK3AndKeepsItsAggregationForTheKlTerm) {
  const Rollouts rollouts{
      .log_probs = {{-4}, {-2, -2}}, .reference_log_probs = {{-1}, {-1, -1}}, .rewards = {0, 0}};
  const double pull = std::expm1(1) / 3;
  expect_close(policy_gradient(verl({.loss_mode = "gspo", .kl_loss_coef = 1}), rollouts),
               {{0}, {pull, pull}});
  expect_close(policy_gradient(verl({.kl_loss_coef = 1, .kl_loss_type = "k3+"}), rollouts),
               {{1}, {1. / 3, 1. / 3}});
}

TEST(Advantages, EqualRewardsGiveExactlyZero) {
  EXPECT_THAT(advantages({}, std::vector(7, 0.7)), testing::Each(0.0));
}

TEST(Advantages, GroupsMayDifferInSize) {
  expect_close({advantages({.scale = Advantage::Scale::none}, {1, 3, 0, 0, 6}, {2, 3})},
               {{-1, 1, -2, -2, 4}});
}

TEST(PolicyGradient, RefusesBadInput) {
  EXPECT_REFUSED("The known ones are grpo, bnpo, dapo, dr_grpo", trl_grpo({.loss_type = "ppo"}));
  EXPECT_REFUSED("The known ones are token-mean, ", verl({.loss_agg_mode = "mean"}));
  EXPECT_REFUSED("Set max_completion_length",
                 trl_grpo({.loss_type = "dr_grpo", .max_completion_length = 0}));
  EXPECT_REFUSED("Set loss_scale_factor", verl({.loss_agg_mode = "seq-mean-token-sum-norm"}));
  EXPECT_REFUSED("delta must be positive", trl_grpo({.delta = 0}));
  EXPECT_REFUSED("must hold 1", trl_grpo({.epsilon = NAN}));
  EXPECT_REFUSED("trains on padding",
                 trl_grpo({.loss_type = "luspo", .version = TrlVersion::v1_9}));
  EXPECT_REFUSED("group of one", advantages({}, {1}));
  EXPECT_REFUSED("0/0", advantages({.epsilon = 0}, {1, 1}));
  EXPECT_REFUSED("infinite", advantages({}, {1, INFINITY}));
  EXPECT_REFUSED("whole groups of 2", advantages({}, {1, 2, 3}, {2}));

  const auto changed = [](auto change, const PolicyGradient& objective = {}) {
    Rollouts rollouts = small();
    change(rollouts);
    return policy_gradient(objective, rollouts);
  };
  EXPECT_REFUSED("4 completions but 3 rewards", changed([](auto& r) { r.rewards.pop_back(); }));
  EXPECT_REFUSED("old_log_probs has 1 rows", changed([](auto& r) { r.old_log_probs = {{0}}; }));
  EXPECT_REFUSED("across two generation", changed([](auto& r) { r.generation_size = 1; }));
  EXPECT_REFUSED("reference_log_probs", changed([](auto&) {}, trl_grpo({.beta = 0.1})));
  EXPECT_REFUSED("names sequence 4", policy_gradient({}, small(), {{{4}}}));
}

TEST(PolicyGradient, RefusesARatioOnAClipEdge) {
  const auto on = [](double first, double second) {
    return policy_gradient({}, {.log_probs = {{std::log(first)}, {std::log(second)}},
                                .old_log_probs = {{0}, {0}},
                                .rewards = {2, 0}});
  };
  EXPECT_REFUSED("clip edge", on(1.2, 1));
  EXPECT_REFUSED("clip edge", on(1, 0.8));
}

}  // namespace
