#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "tests/xray/leaks/linked_model.hpp"

namespace xray::detail {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

std::vector<int64_t> equal(int count, int length) { return std::vector<int64_t>(count, length); }

TEST(LeakSearch, CodesTellEveryOrderedPairApart) {
  for (const size_t items : {1, 2, 3, 4, 6, 7, 20, 21, 256}) {
    const std::vector<uint32_t> codes = separating_codes(items);
    ASSERT_EQ(codes.size(), items);
    for (size_t i = 0; i < items; ++i) {
      for (size_t j = 0; j < items; ++j) ASSERT_EQ((codes[i] & ~codes[j]) != 0, i != j);
    }
  }
}

TEST(LeakSearch, ACleanBatchTakesFewPasses) {
  for (const auto& [count, most] : {std::pair{64, 12}, {256, 15}, {4096, 19}}) {
    LinkedRun model({equal(count, 8)});
    const LeakReport report = model.run(model.joined(), 16, blocks_of(8));
    EXPECT_EQ(report.max_leak(), 0);
    EXPECT_EQ(report.passes(), model.passes);
    EXPECT_LE(model.passes, most);
  }
}

TEST(LeakSearch, RowsShareThePassesOfAFullMatrix) {
  LinkedRun model({equal(256, 4)});
  const LeakReport report = model.run(model.joined(), 16, causal);
  EXPECT_LT(model.passes, 40);
  for (int i = 0; i < 256; ++i) {
    for (int j = 0; j < 256; ++j) ASSERT_EQ(report.matrix()[i][j] > 0, i / 4 == j / 4 && j <= i);
  }
}

TEST(LeakSearch, TheMatrixEqualsOnePassPerSequence) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 60; ++trial) {
    const int count = 2 * (1 + trial % 7), size = 3 * count;
    Matrix links(size, std::vector<double>(size));
    for (int from = 0; from < size; ++from) {
      for (int into = from - from % 3; into <= from; ++into) links[from][into] = 1 + random() % 4;
    }
    for (int k = 0; k < trial % 5; ++k) links[random() % size][random() % size] += 1e-7;
    std::vector<double> signal(size);
    for (double& value : signal) value = 0.1 * (1 + random() % 9);

    LinkedRun model({equal(count, 3)});
    model.crosses_rows = true;
    const Link link = [&](int from, int into) { return links[from][into]; };
    const LeakReport report = model.run(model.joined(), 6, link, {}, signal);
    for (int i = 0; i < count; ++i) {
      std::vector<double> squares(count);
      bool future = false;
      for (int into = 0; into < size; ++into) {
        double arrived = 0;
        for (int from = 3 * i; from < 3 * i + 3; ++from) {
          arrived += signal[from] * links[from][into];
          future |= into / 3 == i && into > from && links[from][into] > 0;
        }
        squares[into / 3] += arrived * arrived;
      }
      EXPECT_EQ(report.future()[i] > 0, future) << "trial " << trial;
      for (int j = 0; j < count; ++j) {
        const double expected = std::sqrt(squares[j] / squares[i]);
        ASSERT_NEAR(report.matrix()[i][j], expected, 1e-12 * expected) << "trial " << trial;
      }
    }
  }
}

TEST(LeakSearch, FindsEverySingleLinkInASmallBatch) {
  const Link right = blocks_of(6);
  for (int a = 0; a < 18; ++a) {
    for (int b = 0; b < 18; ++b) {
      LinkedRun model({equal(3, 6)});
      const LeakReport report = model.run(model.joined(), 18, [&](int from, int into) {
        return right(from, into) + (from == a && into == b ? 1e-30 : 0);
      });
      ASSERT_EQ(check_no_leak(report).passed(), right(a, b) > 0) << a << " into " << b;
      ASSERT_EQ(report.future()[a / 6] > 0, a / 6 == b / 6 && b > a);
    }
  }
}

TEST(LeakSearch, FindsBidirectionalChunksInALargeBatch) {
  for (const int chunk : {2, 4, 16, 64}) {
    LinkedRun model({equal(2, 192)});
    const LeakReport report = model.run(
        model.joined(), 192, [&](int from, int into) { return into / chunk <= from / chunk; });
    EXPECT_GT(report.future()[0], 0);
    EXPECT_GT(report.future()[1], 0);
    EXPECT_EQ(main_cause(report), "look-ahead");
  }
  LinkedRun model({equal(2, 192)});
  EXPECT_THAT(check_no_leak(model.run(model.joined(), 192, causal)).message,
              HasSubstr("tested at a sample"));
}

TEST(LeakSearch, ALeakAcrossSequencesIsNoFutureLeak) {
  LinkedRun model({{5, 7, 4}});
  const LeakReport report = model.run(model.joined(), 16, causal);
  EXPECT_THAT(report.future(), ElementsAre(0, 0, 0));
  EXPECT_THAT(report.padding(), ElementsAre(0, 0, 0));
  // Sequence 2 brings 4 to each of 5 tokens, and 4, 3, 2, 1 to its own.
  EXPECT_DOUBLE_EQ(report.matrix()[2][0], std::sqrt(80.0 / 30));
}

TEST(LeakSearch, TheTokenMapIsTheJacobian) {
  LinkedRun model({.lengths = {3, 2, 3}, .token_map = true, .ends_with_eos = true});
  const Link window = [](int from, int into) {
    return into <= from && from - into <= 2 ? 1.0 / (1 + from - into) : 0;
  };
  const LeakReport report = model.run(model.joined(), 8, window);
  for (int t = 0; t < 8; ++t) {
    for (int u = 0; u < 8; ++u) EXPECT_DOUBLE_EQ(report.token_map()[t][u], window(t, u));
  }
  EXPECT_EQ(report.reach(), 2);
}

TEST(LeakSearch, ADeclarationCoversOnlyEarlierMembersOfTheGroup) {
  const auto passes = [](LeakRequest request, const Link& link) {
    request.lengths = equal(4, 2);
    LinkedRun model(request);
    return check_no_leak(model.run(model.joined(), 8, link)).passed();
  };
  EXPECT_TRUE(passes({.documents_attend = true}, causal));
  EXPECT_TRUE(passes({.attending_groups = {{0, 1}, {2, 3}}}, blocks_of(4)));
  EXPECT_FALSE(passes({.attending_groups = {{0, 1}}}, blocks_of(4)));
  EXPECT_FALSE(passes({.attending_groups = {{0, 1}, {2, 3}}}, causal));
  for (const int ahead : {3, 4}) {
    EXPECT_FALSE(passes({.documents_attend = true}, [&](int from, int into) {
      return causal(from, into) + (from == 2 && into == ahead);
    }));
  }
}

TEST(LeakSearch, MeasuresWhatReachesPadding) {
  const LeakReport report = LinkedRun({{2, 3}}).run({0, 8, 9, 10, 11, 12}, 3, causal);
  // Sequence 0 brings 2 to its pad, and 2, 1 to its own tokens.
  EXPECT_THAT(report.padding(), ElementsAre(testing::DoubleEq(std::sqrt(4.0 / 5)), 0));
}

TEST(LeakSearch, TellsSpecialTokensFromPadding) {
  // Tracers are 8 9 and 10 11 12.
  const auto cause = [](const std::vector<int64_t>& ids, LeakRequest request = {}) {
    request.lengths = {2, 3};
    return main_cause(LinkedRun(request).run(ids, static_cast<int>(ids.size()) / 2, causal));
  };
  EXPECT_EQ(cause({1, 8, 9, 2, 0, 1, 10, 11, 12, 2}), "");
  EXPECT_EQ(cause({8, 9, 5, 5, 10, 11, 12, 5}), "");
  EXPECT_EQ(cause({0, 8, 9, 10, 11, 12}), "attended-padding");
  EXPECT_EQ(cause({1, 8, 9, 10, 11, 12}), "attended-padding");
  EXPECT_EQ(cause({2, 2, 8, 9, 2, 10, 11, 12}), "attended-padding");
  EXPECT_EQ(cause({0, 8, 9, 0, 0, 10, 11, 12}), "attended-padding");
  EXPECT_EQ(cause({0, 8, 9, 0, 0, 10, 11, 12}, {.adds_bos = true, .bos_id = 0}), "");
  const std::vector<int64_t> joined_by_zero{8, 9, 0, 10, 11, 12, 0, 0, 0, 0, 0, 0};
  EXPECT_EQ(cause(joined_by_zero, {.documents_attend = true}), "attended-padding");
  EXPECT_EQ(cause(joined_by_zero, {.documents_attend = true, .pad_id = 3}), "");
  EXPECT_EQ(cause(joined_by_zero, {.documents_attend = true, .eos_id = 0, .adds_eos = true}), "");
  EXPECT_EQ(cause({8, 0, 9, 10, 11, 12}), "attended-padding");
}

TEST(LeakSearch, SpecialTokensOfATemplateBelongToTheirSequence) {
  const LeakRequest chat{.lengths = {7, 7},
                         .slots = {3, 4, -1, 2, 3, -1, 2, 3, 4, -1, 2, 3, -1, 2}};
  LinkedRun apart(chat);
  EXPECT_EQ(apart.run(apart.joined(), 14, blocks_of(7)).max_leak(), 0);
  LinkedRun touching(chat);
  const LeakReport report = touching.run(touching.joined(), 14, [](int from, int into) {
    return blocks_of(7)(from, into) + (from == 7 && into == 6);
  });
  EXPECT_GT(report.matrix()[1][0], 0);
  EXPECT_THAT(report.padding(), ElementsAre(0, 0));
}

TEST(LeakSearch, NamesWhatItCouldNotRead) {
  const auto read = [](const std::vector<double>& signal, const Link& link = blocks_of(2)) {
    LinkedRun model({equal(3, 2)});
    const LeakReport report = model.run(model.joined(), 6, link, {}, signal);
    EXPECT_EQ(check_no_leak(report).outcome, Outcome::no_reading);
    EXPECT_TRUE(std::isnan(report.max_leak()) && std::isnan(report.matrix()[1][0]));
    return main_cause(report);
  };
  EXPECT_EQ(read({0, 0, 0, 0, 0, 0}), "no-gradient");
  EXPECT_EQ(read({1, 1, NAN, 1, 1, 1}), "not-finite");
  EXPECT_EQ(read({}, [](int, int) { return INFINITY; }), "not-finite");
  EXPECT_EQ(read({}, [](int, int) { return 0; }), "embedding-cut-off");
  EXPECT_EQ(read({1, 1, 0, 0, 0, 0}), "one-sequence-trained");
  EXPECT_EQ(read({1, 1, 1}), "untraced-tokens");
}

TEST(LeakSearch, AModelThatMixesNoTokensGivesNoReading) {
  const Link own_token = [](int from, int into) { return from == into; };
  for (const int length : {2, 3, 200}) {
    LinkedRun off({equal(3, length)}), on({equal(3, length)});
    const LeakReport report = off.run(off.joined(), 3 * length, own_token);
    EXPECT_EQ(check_no_leak(report).outcome, Outcome::no_reading);
    EXPECT_EQ(main_cause(report), "no-mixing");
    // The shortest reach that there is, one token back, is enough.
    const Link one_back = [&](int from, int into) {
      return from - into <= 1 ? blocks_of(length)(from, into) : 0;
    };
    EXPECT_EQ(on.run(on.joined(), 3 * length, one_back).max_leak(), 0);
  }
  LinkedRun first_tokens({equal(2, 2)});
  EXPECT_THAT(
      check_no_leak(first_tokens.run(first_tokens.joined(), 2, causal, {}, {1, 0, 1, 0})).message,
      HasSubstr("three or more tokens"));
}

TEST(LeakSearch, EveryCutFindsALookAheadAtAnyOneTokenOfALargeBatch) {
  for (const int token : {0, 1, 22, 42}) {
    LinkedRun model({.lengths = equal(6, 45), .every_cut = true});
    const LeakReport report = model.run(model.joined(), 45, [&](int from, int into) {
      return causal(from, into) + (from == token && into == token + 1);
    });
    EXPECT_EQ(main_cause(report), "look-ahead");
  }
}

TEST(LeakSearch, ListsOnlyTheBlindSpotsThatTheLengthsLeave) {
  // Tracer ids start at 8.
  const auto spots = [](const std::vector<int64_t>& lengths, const std::vector<int64_t>& ids,
                        int row) {
    return check_no_leak(LinkedRun({lengths}).run(ids, row, causal)).blind_spots;
  };
  EXPECT_THAT(spots({3, 3}, {8, 9, 10, 11, 12, 13}, 3),
              ElementsAre(HasSubstr("of packing"), HasSubstr("of padding")));
  EXPECT_THAT(spots({2, 4}, {8, 9, 0, 0, 10, 11, 12, 13}, 4), ElementsAre(HasSubstr("of packing")));
  EXPECT_THAT(spots({1, 1, 2}, {1, 8, 0, 1, 9, 0, 1, 10, 11}, 3), ElementsAre());
  EXPECT_THAT(spots({1, 1, 2}, {5, 8, 0, 5, 9, 0, 5, 10, 11}, 3),
              ElementsAre(HasSubstr("pad of id 5")));
}

TEST(LeakSearch, ASequenceWithoutALossIsABlindSpotButCanBeReached) {
  LinkedRun apart({equal(3, 2)});
  const Verdict verdict =
      check_no_leak(apart.run(apart.joined(), 6, blocks_of(2), {}, {0, 0, 1, 1, 1, 1}));
  EXPECT_TRUE(verdict.passed());
  EXPECT_EQ(verdict.blind_spots.front(), "leaks from sequence 0, which sent no gradient");
  LinkedRun joined({equal(3, 2)});
  EXPECT_GT(joined.run(joined.joined(), 6, causal, {}, {0, 0, 1, 1, 0, 0}).matrix()[1][0], 0);
}

TEST(LeakSearch, RefusesBadRequests) {
  const auto refused = [](const LeakRequest& request, const char* words) {
    EXPECT_THAT([&] { LeakBatch("measure_leaks", request); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(words)));
  };
  refused({{5}}, "needs at least two");
  refused({{5, 0}}, "lengths[1] is 0");
  refused({equal(4097, 2)}, "at most 4,096 sequences");
  refused({.lengths = {1000, 25}, .token_map = true}, "at most 1,024 tokens");
  refused({.lengths = {2, 2}, .attending_groups = {{0, 2}}}, "names sequence 2");
  refused({.lengths = {2, 2}, .attending_groups = {{0}, {0}}}, "twice");
  refused({.lengths = {2, 1}, .ends_with_eos = true}, "lengths[1] is 1");
  refused({.lengths = {2, 2}, .eos_id = 8}, "eos_id must be from 0 to 7");
  refused({.lengths = equal(9, 2), .fixed_vocab = 20}, "needs 21 ids");
  EXPECT_NO_THROW(LeakBatch("measure_leaks", {.lengths = {5}, .documents_attend = true}));
  EXPECT_LE(LeakBatch("measure_leaks", {.lengths = {30, 30}, .fixed_vocab = 20}).vocab(), 20);
}

}  // namespace
}  // namespace xray::detail
