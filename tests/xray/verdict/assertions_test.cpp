#include <gtest/gtest-spi.h>

#include "tests/xray/staged.hpp"
#include "token_xray/weight_assertions.hpp"

namespace xray {
namespace {

using staged::Gradient;
using staged::kTargets;
using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

const Weights kMean = intended::token_mean(kTargets);
const Weights kMeans = intended::mean_of_microbatch_means(kTargets, intended::microbatches(8, 2));

Report right() { return Gradient().train(kMean).report(); }
Report wrong() { return Gradient().train(kMeans).report(); }
Report shifted() { return Gradient().train_offset(2, 0.025).report(); }
Report unread() { return Gradient().report({}); }

/// The text of the failures that `assertions` records.
template <class Function>
std::string failures_of(const Function& assertions) {
  testing::TestPartResultArray results;
  {
    const testing::ScopedFakeTestPartResultReporter catching(&results);
    assertions();
  }
  std::string text;
  for (int i = 0; i < results.size(); ++i) text += results.GetTestPartResult(i).message();
  return text;
}

TEST(Assertions, PassOnRightWeights) {
  const Report by_sequence = Gradient().train(intended::sequence_mean(kTargets)).report();
  EXPECT_TOKEN_MEAN(right());
  ASSERT_TOKEN_MEAN(wrong(), 0.5);
  EXPECT_SEQUENCE_MEAN(by_sequence);
  ASSERT_SEQUENCE_MEAN(by_sequence);
  EXPECT_WEIGHTS(wrong(), kMeans);
  ASSERT_WEIGHTS(Gradient({2, 3}).train({{0.5}, {0.2, 0.3}}).report(), {{0.5}, {0.2, 0.3}});
  EXPECT_PURE_RESCALING(wrong());
  ASSERT_PURE_RESCALING(wrong());
  EXPECT_THAT(right(), testing::AllOf(IsTokenMean(), Not(IsSequenceMean()), IsPureRescaling()));
  EXPECT_THAT(wrong(), testing::AllOf(Not(IsTokenMean()), HasWeights(kMeans)));
}

TEST(Assertions, FailOnWrongWeights) {
  EXPECT_NONFATAL_FAILURE(EXPECT_TOKEN_MEAN(wrong()) << "streamed", "streamed");
  EXPECT_FATAL_FAILURE(ASSERT_TOKEN_MEAN(wrong()) << "streamed", "streamed");
  EXPECT_NONFATAL_FAILURE(EXPECT_SEQUENCE_MEAN(right()), "a token mean over the whole update");
  EXPECT_FATAL_FAILURE(ASSERT_SEQUENCE_MEAN(right()), "a token mean over the whole update");
  EXPECT_NONFATAL_FAILURE(EXPECT_WEIGHTS(right(), kMeans), "intended");
  EXPECT_FATAL_FAILURE(ASSERT_WEIGHTS(right(), kMeans), "intended");
  EXPECT_NONFATAL_FAILURE(EXPECT_PURE_RESCALING(shifted()), "shifted twice");
  EXPECT_FATAL_FAILURE(ASSERT_PURE_RESCALING(shifted()), "shifted twice");
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(wrong(), IsTokenMean()), "a mean of micro-batch means");
}

TEST(Assertions, NoReadingFailsEvenANegatedMatcher) {
  EXPECT_NONFATAL_FAILURE(EXPECT_TOKEN_MEAN(unread()), "Actual: no reading");
  EXPECT_THAT(failures_of([] { EXPECT_THAT(unread(), IsTokenMean()); }), HasSubstr("no gradient"));
  EXPECT_THAT(failures_of([] { EXPECT_THAT(unread(), Not(IsTokenMean())); }),
              HasSubstr("no gradient"));
}

TEST(Assertions, EvaluateTheirArgumentOnce) {
  int calls = 0;
  EXPECT_TOKEN_MEAN((++calls, right()));
  EXPECT_EQ(calls, 1);
}

/// What the assertions print on stdout.
template <class Function>
std::string printed_by(const Function& assertions) {
  testing::internal::CaptureStdout();
  assertions();
  return testing::internal::GetCapturedStdout();
}

Report right_at(const Lengths& lengths) {
  Gradient gradient(lengths.values());
  return gradient.train(gradient.token_mean()).report();
}

TEST(Assertions, APassSaysOnceWhatItsLengthsHide) {
  const std::string printed = printed_by([] {
    for (int i = 0; i < 3; ++i) EXPECT_TOKEN_MEAN(right_at({5, 5, 5, 5}));
  });
  EXPECT_THAT(printed, ContainsRegex("WARNING.*cannot see a mean of sequence means;"));
  EXPECT_EQ(std::ranges::count(printed, '\n'), 1);
  EXPECT_THAT(printed_by([] { EXPECT_THAT(right_at({5, 5}), IsSequenceMean()); }),
              HasSubstr("cannot see a mean of sequence means"));
  EXPECT_EQ(printed_by([] { EXPECT_TOKEN_MEAN(right_at(default_lengths())); }), "");
}

TEST(FailureText, NeverWritesASmallWeightAsZero) {
  EXPECT_THAT(check_token_mean(Gradient().train(detail::times(kMean, 3e-7)).report()).message,
              HasSubstr("every weight is 3e-07/N"));
  Weights weights = kMean;
  std::ranges::fill(weights[2], -0.004 / 48);
  std::ranges::fill(weights[3], 0);
  const Report report = Gradient().train(weights).report();
  EXPECT_THAT(check_token_mean(report).message, HasSubstr("run from -0.004/N to 1.00/N"));
  EXPECT_THAT(report.table(), ContainsRegex("2 +2 +-0.004\n +3 +11 +0.00\n"));
  EXPECT_THAT(check_weights(right(), weights).message, ContainsRegex("2 +2 +1.00 +-0.004 "));
  EXPECT_THAT(check_token_mean(shifted()).message, HasSubstr("every weight is 0.00/N"));
}

TEST(FailureText, LeadsWithTheFindingAndEndsWithTheFix) {
  const Report report = wrong();
  const std::string text = failures_of([&] { EXPECT_TOKEN_MEAN(report); });
  EXPECT_THAT(text, testing::StartsWith(R"(Value of: report
Expected: every target token has weight 1/N (N = 48)
  Actual: weights run from 0.86/N to 1.33/N

  seq  targets   w·N
    0        4  1.00  ██████
    1        8  1.00  ██████
    2        2  0.92  ██████
    3       11  0.92  ██████
    4        6  1.33  ████████
    5        3  1.33  ████████
    6        9  0.86  █████
    7        5  0.86  █████
Cause: a mean of micro-batch means (4 micro-batches of 2); this fits every token within )"));
  EXPECT_THAT(text,
              ContainsRegex("within [0-9]e-1[56].\n  Fix: sum the token losses, and divide by "
                            "the targets of the whole update.\n?$"));
}

TEST(FailureText, ALongBatchShowsItsWorstRows) {
  Gradient gradient(std::vector<int64_t>(300, 4));
  Weights weights = gradient.token_mean();
  weights[271][1] *= 3;
  const std::string text = check_token_mean(gradient.train(weights).report()).message;
  EXPECT_THAT(text, ContainsRegex("271 +3 +1.00 to 3.00"));
  EXPECT_THAT(text, HasSubstr("the worst 8 of 300 sequences"));
  EXPECT_LT(std::ranges::count(text, '\n'), 20);
}

TEST(FailureText, ShowsEnoughDigitsForASmallError) {
  const Report report = Gradient().train(detail::times(kMean, 1.00002)).report();
  EXPECT_THAT(check_token_mean(report).message, HasSubstr("every weight is 1.000020/N"));
}

TEST(FailureText, ListsUnintendedTargets) {
  EXPECT_THAT(check_token_mean(shifted()).message,
              HasSubstr("sequence 0, position 1: id 15 predicts id 17 with weight 1.2/N"));
}

}  // namespace
}  // namespace xray
