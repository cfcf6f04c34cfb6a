#include <gmock/gmock.h>

#include "tests/intended/refusal.hpp"
#include "tests/xray/staged.hpp"

namespace xray {
namespace {

using detail::Precision;
using detail::times;
using staged::Gradient;
using staged::ids_of;
using staged::kTargets;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const Weights kMean = intended::token_mean(kTargets);

Report one_weight_off(double error, Precision precision = Precision::float64) {
  Weights weights = kMean;
  weights[3][5] *= 1 + error;
  Gradient gradient;
  return gradient.plant_for(precision).train(weights).report();
}

TEST(Verdict, TheToleranceFollowsTheType) {
  for (const auto& [precision, tolerance] : {std::pair{Precision::float64, 1e-9},
                                             {Precision::float32, 1e-5},
                                             {Precision::float16, 4e-3},
                                             {Precision::bfloat16, 2e-2}}) {
    for (const double sign : {1, -1}) {
      // A half type reads a token with an id of its own from a whole row, to within 0.1%.
      const bool half = detail::is_half(precision);
      const double edge = half ? 1e-3 : tolerance;
      const Verdict within = check_token_mean(one_weight_off(sign * 0.9 * edge, precision));
      EXPECT_TRUE(within.passed()) << within.message;
      EXPECT_EQ(within.tolerance, tolerance);
      EXPECT_THAT(within.blind_spots, Contains(HasSubstr("in a single weight")).Times(half));
      const double beyond = sign * (half ? 2 : 1.1) * edge;
      EXPECT_FALSE(check_token_mean(one_weight_off(beyond, precision)).passed());
    }
  }
}

TEST(Verdict, AGivenToleranceHoldsOnBothSides) {
  const Report report = one_weight_off(0.01);
  EXPECT_EQ(check_token_mean(report, 0.0101).outcome, Outcome::pass);
  EXPECT_EQ(check_token_mean(report, 0.0099).outcome, Outcome::fail);
  EXPECT_NEAR(check_token_mean(report).max_deviation, 0.01, 1e-12);
  EXPECT_REFUSED("tolerance", check_token_mean(report, -1));
  EXPECT_REFUSED("tolerance", check_token_mean(report, NAN));
}

TEST(Verdict, ReportsTheScaleApartFromTheShape) {
  const Verdict verdict = check_token_mean(Gradient().train(times(kMean, 0.3)).report());
  EXPECT_EQ(verdict.outcome, Outcome::fail);
  EXPECT_NEAR(verdict.scale, 0.3, 1e-12);
}

TEST(Verdict, RoundingExcusesOneWeightButNotTheScale) {
  const auto passes = [](const Weights& weights) {
    Gradient gradient;
    detail::Reading reading = gradient.reading(gradient.train(weights).tensors());
    std::ranges::fill(reading.rounding, 1e-3 / 48);
    return check_token_mean(detail::make_report(reading), 1e-5).passed();
  };
  Weights one_off = kMean;
  one_off[3][5] *= 1 + 1e-4;
  EXPECT_TRUE(passes(one_off));
  EXPECT_FALSE(passes(times(kMean, 1 + 1e-4)));
}

TEST(Verdict, TellsTheTwoMeansApart) {
  const Report by_sequence = Gradient().train(intended::sequence_mean(kTargets)).report();
  EXPECT_TRUE(check_sequence_mean(by_sequence).passed());
  EXPECT_THAT(ids_of(check_token_mean(by_sequence)), ElementsAre("sequence-mean"));
  EXPECT_THAT(ids_of(check_sequence_mean(one_weight_off(0))), ElementsAre("token-mean"));
}

TEST(Verdict, RefusesATableOfAnotherShape) {
  const Report report = one_weight_off(0);
  EXPECT_REFUSED("have 2 rows, but the report has 8", check_weights(report, {{1.0}, {1.0}}));
  EXPECT_REFUSED("not its lengths", check_weights(report, intended::token_mean(report.lengths())));
  Weights with_nan = kMean;
  with_nan[2][0] = NAN;
  EXPECT_REFUSED("row 2", check_weights(report, with_nan));
}

TEST(Verdict, AnAllZeroObjectiveProvesNothing) {
  EXPECT_EQ(check_weights(one_weight_off(0), times(kMean, 0)).outcome, Outcome::no_reading);
}

TEST(Verdict, AFindingFailsRightWeights) {
  detail::Reading reading = one_weight_off(0).reading();
  reading.findings.push_back({"some-finding", "text.", "fix."});
  const Verdict verdict = check_token_mean(detail::make_report(reading));
  EXPECT_EQ(verdict.outcome, Outcome::fail);
  EXPECT_THAT(ids_of(verdict), ElementsAre("some-finding"));
}

TEST(Verdict, RoundingAsLargeAsAWeightIsNoReading) {
  detail::Reading reading = one_weight_off(0).reading();
  reading.rounding[4] = 0.24 / 48;
  EXPECT_THAT(check_token_mean(detail::make_report(reading)).blind_spots,
              Contains(HasSubstr("less than 0.48")));
  reading.rounding[4] = 0.26 / 48;
  EXPECT_THAT(ids_of(check_token_mean(detail::make_report(reading))), ElementsAre("too-coarse"));
}

TEST(Verdict, AnUnknownScaleLeavesTheShapeToJudge) {
  const auto judged = [](const Weights& weights) {
    detail::Reading reading = Gradient().train(weights).report().reading();
    reading.shape_only = true;
    return check_token_mean(detail::make_report(reading));
  };
  EXPECT_THAT(judged(times(kMean, 7)).blind_spots, Contains(HasSubstr("the scale is unknown")));
  EXPECT_EQ(judged(times(kMean, -7)).outcome, Outcome::fail);
  EXPECT_EQ(judged(intended::sequence_mean(kTargets)).outcome, Outcome::fail);
}

TEST(Verdict, AHalfPrecisionReportOfVersion1KeepsItsTolerance) {
  detail::Reading reading = one_weight_off(0.01, Precision::bfloat16).reading();
  EXPECT_FALSE(check_token_mean(detail::make_report(reading)).passed());
  reading.precise.clear();
  const Verdict verdict =
      check_token_mean(Report::from_json(detail::make_report(reading).to_json()));
  EXPECT_TRUE(verdict.passed());
  EXPECT_THAT(verdict.blind_spots, Contains(HasSubstr("were not averaged")));
}

TEST(BlindSpots, TheDefaultLengthsHaveNone) {
  Gradient gradient(default_lengths().values());
  const Verdict verdict = check_token_mean(gradient.train(gradient.token_mean()).report());
  EXPECT_TRUE(verdict.passed());
  EXPECT_THAT(verdict.blind_spots, IsEmpty());
}

TEST(BlindSpots, EqualLengthsHideAMeanOfMeans) {
  Gradient gradient({5, 5, 5, 5});
  EXPECT_THAT(check_token_mean(gradient.train(gradient.token_mean()).report()).blind_spots,
              testing::IsSupersetOf({HasSubstr("sequence means"), HasSubstr("micro-batch means"),
                                     HasSubstr("per-rank mean")}));
}

TEST(BlindSpots, ThoseThatTheLengthsCauseAreListedApart) {
  const auto verdict_at = [](const Lengths& lengths, Precision precision) {
    Gradient gradient(lengths.values());
    gradient.plant_for(precision).train(gradient.token_mean());
    return check_token_mean(gradient.report());
  };
  for (const Precision precision :
       {Precision::float64, Precision::float32, Precision::float16, Precision::bfloat16}) {
    const Verdict even = verdict_at({5, 5, 5, 5}, precision);
    EXPECT_THAT(even.hidden_by_lengths, Contains("a mean of sequence means"));
    EXPECT_THAT(even.hidden_by_lengths, testing::IsSubsetOf(even.blind_spots));
    EXPECT_THAT(even.hidden_by_lengths, Contains(HasSubstr("in a single weight")).Times(0));
    const Verdict usual = verdict_at(default_lengths(), precision);
    EXPECT_THAT(usual.hidden_by_lengths, IsEmpty());
    EXPECT_THAT(usual.blind_spots, testing::Each(HasSubstr("in a single weight")));
  }
}

TEST(BlindSpots, AnEvenSplitHidesItsOwnMean) {
  Gradient gradient({3, 5, 9, 7});
  gradient.train(gradient.token_mean()).split = {{{0, 2}, {1, 3}}};
  EXPECT_THAT(check_token_mean(gradient.report()).blind_spots,
              ElementsAre(HasSubstr("micro-batch means, since they hold equally many")));
}

TEST(BlindSpots, ACoarseTypeHidesACountThatIsOffByOne) {
  Gradient gradient({3, 1900, 20});
  gradient.train(gradient.token_mean()).precision = Precision::bfloat16;
  EXPECT_THAT(check_token_mean(gradient.report()).blind_spots, Contains(HasSubstr("off by one")));
}

}  // namespace
}  // namespace xray
