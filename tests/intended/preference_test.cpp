#include "token_xray/preference.hpp"

#include "tests/intended/refusal.hpp"
#include "tests/intended/vectors.hpp"

namespace {

using namespace xray::intended;
using nlohmann::json;
using vectors::expect_close;
using xray::Weights;

Weights interleaved(const Weights& chosen, const Weights& rejected) {
  Weights rows;
  for (size_t p = 0; p < chosen.size(); ++p) rows.insert(rows.end(), {chosen[p], rejected[p]});
  return rows;
}

Preference objective_of(const json& inputs) {
  Preference objective{.loss_type = inputs.at("loss_type"),
                       .loss_weights = inputs.value("loss_weights", std::vector{1.0}),
                       .beta = inputs.at("beta"),
                       .label_smoothing = inputs.value("label_smoothing", 0.0),
                       .ld_alpha = inputs.value("ld_alpha", 1.0),
                       .f_divergence_type = inputs.value("f_divergence", "reverse_kl"),
                       .discopop_tau = inputs.value("discopop_tau", 0.05)};
  if (inputs.contains("cpo_alpha")) {
    objective.loss_type.emplace_back("sft");
    objective.loss_weights.push_back(inputs.at("cpo_alpha"));
  }
  return objective;
}

TEST(Preference, ReproducesTheWorkedExamples) {
  const auto examples = vectors::of_family("preference");
  ASSERT_EQ(examples.size(), 27);
  for (const auto& example : examples) {
    SCOPED_TRACE(example.at("name").get<std::string>());
    const json& inputs = example.at("inputs");
    const json& expected = example.at("expected");
    Pairs pairs{.log_probs = interleaved(inputs.at("chosen_logp"), inputs.at("rejected_logp")),
                .reference_log_probs = interleaved(inputs.value("chosen_ref_logp", Weights{}),
                                                   inputs.value("rejected_ref_logp", Weights{}))};
    Weights weights = interleaved(expected.at("chosen_weights"), expected.at("rejected_weights"));
    for (const auto& prompt : expected.value("chosen_prompt_weights", Weights{})) {
      auto& row = weights[2 * pairs.prompt_targets.size()];
      row.insert(row.begin(), prompt.begin(), prompt.end());
      pairs.prompt_targets.push_back(prompt.size());
    }
    expect_close(preference(objective_of(inputs), pairs, inputs.value("split", xray::Split{})),
                 weights);
  }
}

TEST(Kto, ReproducesTheWorkedExamples) {
  const auto examples = vectors::of_family("kto");
  ASSERT_EQ(examples.size(), 2);
  for (const auto& example : examples) {
    const json& inputs = example.at("inputs");
    const Kto objective{inputs.at("beta"), inputs.at("desirable_weight"),
                        inputs.at("undesirable_weight"), inputs.at("kl_baseline")};
    expect_close(kto(objective, inputs.at("logp"), inputs.at("ref_logp"), inputs.at("desirable")),
                 example.at("expected").at("weights"));
  }
}

TEST(Kto, AveragesEachMicrobatchOverItsOwnRows) {
  const Weights same{{-1}, {-1}, {-1}};
  expect_close(kto({.beta = 4}, same, same, {true, true, false}, {{{0}, {1, 2}}}),
               {{0.5}, {0.25}, {-0.25}});
}

/// a = 2 and b = 0.
const Pairs kPair{.log_probs = {{-1}, {-1, -1}}, .reference_log_probs = {{-3}, {-1, -1}}};

TEST(Preference, UdpoIsTheSlopeOfItsLoss) {
  const auto loss = [](double x) {
    return -3 * std::log((std::exp(x) + 0.25) / (std::exp(x) + 1));
  };
  const Weights weights =
      preference({.loss_type = {"udpo"}, .beta = 1, .label_smoothing = 0.2}, kPair);
  EXPECT_NEAR(weights[0][0], (loss(2 - 1e-5) - loss(2 + 1e-5)) / 2e-5, 1e-9);
  expect_close(preference({.loss_type = {"udpo"}}, kPair), preference({}, kPair));
}

TEST(Preference, ScoresAreZeroAtTheReferenceSinceTrl110) {
  const auto rejected = [](const char* version) {
    return preference({.loss_type = {"ipo"}, .f_divergence_type = "forward_kl", .version = version},
                      kPair)[1][0];
  };
  EXPECT_NEAR(rejected("1.10.0"), -(10 - 2 * (1 - std::exp(-2))) / 2, 1e-12);
  EXPECT_NEAR(rejected(TrlVersion::v1_9), -(10 - 2 * (0.5 - std::exp(-2))) / 2, 1e-12);
}

TEST(Preference, HugeMarginsDoNotOverflow) {
  const Pairs pairs{.log_probs = {{-1e4}, {0}, {0}, {-1e4}},
                    .reference_log_probs = Weights(4, {0})};
  expect_close(preference({.beta = 0.5}, pairs), {{0.25}, {-0.25}, {0}, {0}});
}

TEST(Preference, RefusesBadInput) {
  EXPECT_REFUSED("The known ones are sigmoid, ", preference({.loss_type = {"dpo"}}, kPair));
  EXPECT_REFUSED("The known ones are reverse_kl, ", preference({.f_divergence_type = "kl"}, kPair));
  EXPECT_REFUSED("hinge's edge", preference({.loss_type = {"hinge"}, .beta = 0.5}, kPair));
  EXPECT_REFUSED("tie", preference({.loss_type = {"aot"}}, kPair, {{{0, 0}}}));
  EXPECT_REFUSED("2 loss weights", preference({.loss_weights = {1, 2}}, kPair));
  EXPECT_REFUSED("ipo divides by beta", preference({.loss_type = {"ipo"}, .beta = 0}, kPair));
  EXPECT_REFUSED("below 0.5", preference({.loss_type = {"robust"}, .label_smoothing = 0.5}, kPair));
  EXPECT_REFUSED("Set it above 0", preference({.loss_type = {"exo_pair"}}, kPair));
  EXPECT_REFUSED("prompt_targets", preference({.loss_type = {"orpo"}}, kPair));
  EXPECT_REFUSED("do not make pairs", preference({}, {.log_probs = {{-1}}}));
  EXPECT_REFUSED("reference_log_probs has 0 rows", preference({}, {.log_probs = kPair.log_probs}));
  EXPECT_REFUSED("0 labels", kto({}, kPair.log_probs, kPair.log_probs, {}));
}

}  // namespace
