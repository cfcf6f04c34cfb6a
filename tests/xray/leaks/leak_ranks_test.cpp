#include <gmock/gmock.h>

#include "tests/xray/leaks/linked_model.hpp"
#include "token_xray/leak_assertions.hpp"

namespace xray::detail {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

const LeakRequest kFourOfFour{{4, 4, 4, 4}};

/// The part of a rank that packs the sequences from `first` up to `end` into one row.
std::string part(int64_t first, int64_t end, const Link& link) {
  LinkedRun rank(kFourOfFour);
  const std::vector<int64_t> all = rank.joined();
  const std::vector<int64_t> own(all.begin() + 4 * first, all.begin() + 4 * end);
  if (!own.empty()) rank.run(own, static_cast<int>(own.size()), link, {.seen = true});
  return rank.recorder.rank_part();
}

LeakReport merged(const std::vector<std::string>& parts) {
  LeakRecorder whole("leaks", kFourOfFour);
  whole.merge_ranks(parts);
  return whole.finish();
}

double not_finite(int /*from*/, int /*into*/) { return NAN; }

TEST(LeaksOnRanks, ASequenceIsSilentOnlyIfItIsOnAllRanks) {
  const Link apart = blocks_of(4);
  const Verdict verdict =
      check_no_leak(merged({part(0, 2, apart), part(0, 0, apart), part(2, 3, apart)}));
  EXPECT_TRUE(verdict.passed());
  EXPECT_THAT(verdict.blind_spots, ElementsAre(HasSubstr("leaks from sequence 3, which"),
                                               HasSubstr("faults of padding")));
}

TEST(LeaksOnRanks, ALeakOnAnyRankIsALeak) {
  const LeakReport report = merged({part(0, 2, blocks_of(4)), part(2, 4, causal)});
  EXPECT_EQ(main_cause(report), "no-boundaries");
  // Each of 4 tokens gets 4, against 4, 3, 2 and 1 on the sequence's own.
  EXPECT_DOUBLE_EQ(report.matrix()[3][2], std::sqrt(64.0 / 30));
  EXPECT_EQ(report.reach(), 4);
  EXPECT_EQ(main_cause(merged({part(0, 4, causal), part(0, 4, blocks_of(4))})), "no-boundaries");
  EXPECT_EQ(main_cause(merged({part(0, 2, not_finite), part(2, 4, causal)})), "no-boundaries");
}

TEST(LeaksOnRanks, GiveNoReadingIfALeakCouldHaveGoneUnseen) {
  EXPECT_EQ(main_cause(merged({part(0, 2, not_finite), part(2, 4, blocks_of(4))})), "not-finite");
  EXPECT_EQ(main_cause(merged({part(0, 1, causal), part(1, 2, causal)})), "one-sequence-trained");
  EXPECT_EQ(main_cause(merged({part(0, 0, causal), part(0, 0, causal)})), "no-gradient");
  EXPECT_THROW(merged({LeakRecorder("leaks", {{4, 4}}).rank_part()}), std::invalid_argument);
}

/// Each sequence in a pass of its own.
LeakReport one_by_one(const Lengths& lengths) {
  LinkedRun model({lengths.values()});
  for (const auto& ids : model.recorder.batch().sequences()) {
    model.run(ids, static_cast<int>(ids.size()), causal);
  }
  return model.recorder.finish();
}

TEST(LeakLengths, SayWhatTheyHideBesideAPass) {
  const auto hidden = [](const LeakReport& report) {
    return check_no_leak(LeakReport::from_json(report.to_json())).hidden_by_lengths;
  };
  EXPECT_THAT(hidden(one_by_one(default_lengths())), IsEmpty());
  EXPECT_THAT(hidden(one_by_one({4, 4})), ElementsAre(HasSubstr("packing"), HasSubstr("padding")));
  EXPECT_THAT(hidden(one_by_one({3, 4, 300})), ElementsAre(HasSubstr("look-ahead")));

  testing::internal::CaptureStdout();
  EXPECT_NO_LEAK(one_by_one({4, 5}));
  EXPECT_THAT(testing::internal::GetCapturedStdout(), HasSubstr("cannot see faults of packing"));
}

}  // namespace
}  // namespace xray::detail
