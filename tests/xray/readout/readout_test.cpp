#include <gmock/gmock.h>

#include <random>

#include "tests/intended/vectors.hpp"
#include "tests/xray/staged.hpp"

namespace xray {
namespace {

using staged::Gradient;
using staged::ids_of;
using staged::largest_gap;
using testing::Contains;
using testing::ElementsAre;
using testing::FieldsAre;

TEST(TokenLoss, ReproducesTheWorkedLogitGradients) {
  const auto all = vectors::of_family("logits");
  ASSERT_EQ(all.size(), 3);
  for (const auto& vector : all) {
    const auto& inputs = vector.at("inputs");
    const detail::TokenLoss loss{.label_smoothing = inputs.value("epsilon", 0.0),
                                 .z_loss = inputs.value("z_coef", 0.0)};
    detail::ProbeWeights planted{.vocab = 4};
    for (int c = 0; c < detail::kCarriers; ++c) {
      for (const double z : inputs.at("logits").at(c % 2)) planted.logits.push_back(z);
    }
    Weights gradient;
    for (int row = 0; row < 2; ++row) {
      gradient.push_back(detail::predictions(planted, loss)[row].softmax);
      gradient[row][inputs.at("targets").at(row)] -= 1 - loss.label_smoothing;
    }
    vectors::expect_close(detail::times(gradient, -0.5),
                          vector.at("expected").at("minus_grad_logits"));
  }
}

/// With an id for each token, and with reused ids.
class Readout : public testing::TestWithParam<std::vector<int64_t>> {
 protected:
  Gradient gradient{GetParam()};
  const Weights mean = gradient.token_mean();
  const double unit = mean[0][0];
  const Sequences& ids = gradient.batch.sequences;
};
INSTANTIATE_TEST_SUITE_P(Ids, Readout, testing::Values(staged::kLengths, staged::kLong));

TEST_P(Readout, RecoversWeightsOfEitherSign) {
  std::mt19937 random(1);
  Weights weights = mean;
  for (auto& row : weights) {
    for (double& weight : row) weight *= std::uniform_real_distribution(-2.0, 2.0)(random);
  }
  weights[1][2] = 0;
  const Report report = gradient.train(weights).report();
  EXPECT_LT(largest_gap(report.weights(), weights) / unit, 1e-12);
  EXPECT_NEAR(report.min_cos(), 1, 1e-12);
  EXPECT_TRUE(report.unintended().empty());
  EXPECT_TRUE(check_weights(report, weights).passed());
  EXPECT_TRUE(check_pure_rescaling(report).passed());
}

TEST_P(Readout, NormalizedWeightsAreOneUnderATokenMean) {
  const Report report = gradient.train(mean).report();
  EXPECT_LT(largest_gap(report.normalized(), intended::token_sum(report.targets())), 1e-12);
}

TEST_P(Readout, NamesAnUnintendedTargetBySequenceAndPosition) {
  const Report report = gradient.train(mean).train(ids[2].back(), ids[3][0], 0.25).report();
  const int last = ids[2].size() - 1;
  EXPECT_THAT(report.unintended(),
              ElementsAre(FieldsAre("boundary", 2, last, 1, ids[2].back(), ids[3][0],
                                    testing::DoubleNear(0.25, 1e-12))));
  EXPECT_LT(largest_gap(report.weights(), mean) / unit, 1e-12);
  EXPECT_LT(report.min_cos(), 0.5);
  EXPECT_FALSE(check_pure_rescaling(report).passed());
}

TEST_P(Readout, SeesAFaintUnintendedTarget) {
  gradient.train(mean).train(ids[2].back(), kPadId, 1e-8 * unit);
  EXPECT_THAT(ids_of(check_token_mean(gradient.report())), ElementsAre("padding-targets"));
}

TEST_P(Readout, MeasuresSmoothingZLossAndEntropyTogether) {
  const Report report = gradient.train(mean, {0.1, 1e-3, 0.01}).report();
  EXPECT_NEAR(report.terms().label_smoothing, 0.1, 1e-9);
  EXPECT_NEAR(report.terms().z_loss, 1e-3, 1e-9);
  EXPECT_NEAR(report.terms().entropy, 0.01, 1e-9);
  EXPECT_LT(largest_gap(report.weights(), mean) / unit, 1e-9);
  EXPECT_THAT(ids_of(check_token_mean(report)),
              ElementsAre("label-smoothing", "z-loss", "entropy-term"));
}

TEST_P(Readout, ADeclaredLossPassesAndAnotherFails) {
  gradient.train(mean, {.smoothing = 0.1, .z_loss = 1e-3, .temperature = 0.7});
  const auto causes_under = [&](const detail::TokenLoss& declared) {
    gradient.declared = declared;
    return ids_of(check_token_mean(gradient.report()));
  };
  EXPECT_THAT(causes_under({0.7, 0, 0.1, 1e-3}), ElementsAre());
  EXPECT_THAT(causes_under({0.7, 0, 0.2, 1e-3}), ElementsAre("label-smoothing"));
  EXPECT_THAT(causes_under({0.7, 0, 0.1, 0}), ElementsAre("z-loss"));
}

TEST_P(Readout, ATermThatIsDeclaredButAbsentFails) {
  gradient.train(mean).declared.label_smoothing = 0.1;
  EXPECT_THAT(ids_of(check_token_mean(gradient.report())), ElementsAre("label-smoothing"));
}

TEST_P(Readout, NamesAnUndeclaredTemperature) {
  const Verdict verdict = check_token_mean(gradient.train(mean, {.temperature = 0.7}).report());
  ASSERT_THAT(ids_of(verdict), ElementsAre("temperature"));
  EXPECT_THAT(verdict.causes[0].fix, testing::HasSubstr("temperature = 0.7"));
}

TEST_P(Readout, SeesATermOnPadding) {
  // The difference of these two is a z-loss alone.
  gradient.train(mean).train(kPadId, kPadId, unit, {.z_loss = 0.01}).train(kPadId, kPadId, -unit);
  const Report report = gradient.report();
  EXPECT_GT(report.terms().padding, 1e-3);
  EXPECT_THAT(ids_of(check_token_mean(report)), Contains("padding-gradient"));
}

TEST_P(Readout, SaysSoWhenNothingExplainsTheGradient) {
  gradient.train(mean).summed[ids[0][0] * gradient.planted.vocab + 8] += 0.01 * unit;
  const Report report = gradient.report();
  EXPECT_GT(report.terms().unexplained, 1e-4);
  EXPECT_THAT(ids_of(check_token_mean(report)), Contains("unexplained"));
}

TEST_P(Readout, JudgesTheHeadsGradient) {
  auto scaled = gradient.train(mean).tensors();
  for (double& value : scaled.head) value *= 1 + 1e-6;
  EXPECT_THAT(ids_of(check_token_mean(gradient.report(scaled))), ElementsAre("head-gradient"));
  auto penalised = gradient.tensors();
  penalised.head[0] = 1e-9;
  EXPECT_THAT(ids_of(check_token_mean(gradient.report(penalised))), ElementsAre("head-gradient"));
}

TEST_P(Readout, JudgesTheRestOfTheEmbeddingsGradient) {
  auto tensors = gradient.train(mean).tensors();
  tensors.embedding[ids[0][0] * gradient.planted.hidden + gradient.planted.vocab] += 1e-8;
  EXPECT_THAT(ids_of(check_token_mean(gradient.report(tensors))), ElementsAre("outside-logits"));
}

TEST_P(Readout, GivesNoReadingWithoutAFiniteGradient) {
  const auto expect_none = [&](const Gradient::Tensors& tensors, const char* why) {
    const Report report = gradient.report(tensors);
    EXPECT_TRUE(std::isnan(report.weights()[0][0]));
    for (const Verdict& verdict : {check_token_mean(report), check_pure_rescaling(report)}) {
      EXPECT_EQ(verdict.outcome, Outcome::no_reading);
      EXPECT_THAT(ids_of(verdict), ElementsAre(why));
    }
  };
  expect_none({}, "no-gradient");
  expect_none(gradient.tensors(), "zero-gradient");
  auto tensors = gradient.train(mean).tensors();
  tensors.head.back() = INFINITY;
  expect_none(tensors, "not-finite");
  tensors = gradient.tensors();
  tensors.embedding.back() = NAN;
  expect_none(tensors, "not-finite");
}

TEST(Readout, TargetsThatShareAPairShareItsWeight) {
  // The first two sequences are BOS and EOS alone.
  Gradient gradient({1, 1, 3}, {.adds_bos = true, .ends_with_eos = true});
  const Weights read = gradient.train({{0.1}, {0.3}, {0.5, 0.6, 0.7}}).report().weights();
  EXPECT_NEAR(read[0][0], 0.2, 1e-12);
  EXPECT_NEAR(read[1][0], 0.2, 1e-12);
  EXPECT_NEAR(read[2][1], 0.6, 1e-12);
}

}  // namespace
}  // namespace xray
