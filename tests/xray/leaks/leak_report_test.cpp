#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "tests/xray/leaks/linked_model.hpp"
#include "token_xray/leak_assertions.hpp"
#include "xray/leaks/leak_panel.hpp"
#include "xray/saved/saved.hpp"

namespace xray::detail {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Three sequences of 4 tokens in one row.
LeakReport pack(const Link& link, Marks marks = {.seen = true}, LeakRequest request = {}) {
  request.lengths = {4, 4, 4};
  LinkedRun model(request);
  return model.run(model.joined(), 12, link, std::move(marks));
}

LeakReport unread() { return LeakRecorder("measure_leaks", {{4, 4}}).finish(); }

const std::vector<int64_t> kRestarting{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3};
const std::vector<int64_t> kOnes(12, 1);

double three_back(int from, int into) { return from - into <= 3 ? causal(from, into) : 0; }

TEST(LeakCauses, FollowFromWhatTheModelWasTold) {
  const auto cause = [](Marks marks, const Link& link = causal) {
    marks.seen = true;
    return main_cause(pack(link, marks));
  };
  EXPECT_EQ(cause({}), "no-boundaries");
  EXPECT_EQ(cause({.real = kOnes, .positions = kRestarting}), "mask-overrides-positions");
  EXPECT_EQ(cause({.positions = kRestarting, .cache = true}), "cache-overrides-positions");
  EXPECT_EQ(cause({.positions = kRestarting}), "boundaries-ignored");
  EXPECT_EQ(cause({.cumulative_lengths = {0, 4, 8, 12}}), "boundaries-ignored");
  EXPECT_EQ(cause({.cumulative_lengths = {0, 3, 7, 12}}), "boundary-off-by-one");
  EXPECT_EQ(cause({.positions = {0, 1, 2, 3, 4, 0, 1, 2, 3, 0, 1, 2}}), "boundary-off-by-one");
  EXPECT_EQ(cause({.first_key = {0, 0, 0, 0, 0, 5, 5, 5, 5, 9, 9, 9}}), "boundary-off-by-one");
  EXPECT_EQ(cause({.first_key = std::vector<int64_t>(12)}), "mask-crosses-documents");
  EXPECT_EQ(cause({.first_key = {0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8}}, three_back),
            "window-crosses-documents");
  const Marks mamba{.positions = kRestarting, .cache = true, .attention = false, .stateful = true};
  EXPECT_EQ(cause(mamba), "state-crosses-documents");
  EXPECT_EQ(cause(mamba, three_back), "convolution-crosses-documents");
  EXPECT_EQ(cause({}, [](int, int) { return 1; }), "non-causal");
  EXPECT_EQ(cause({}, [](int from, int into) { return from == into || (from == 3 && into == 4); }),
            "later-document");
}

TEST(LeakCauses, AReplacedKernelExcusesOnlyWhatItCouldHaveRead) {
  const auto cause = [](const Marks& marks) {
    LinkedRun model({{4, 4, 4}});
    model.recorder.replace_kernel("flash_attention_2");
    return main_cause(model.run(model.joined(), 12, causal, marks));
  };
  EXPECT_EQ(cause({.seen = true, .positions = kRestarting, .cache = true}), "kernel-replaced");
  EXPECT_EQ(cause({.seen = true}), "no-boundaries");
}

TEST(LeakReport, ReportsPositionsThatDoNotRestart) {
  const auto unrestarted = [](std::vector<int64_t> positions) {
    const LeakReport report = pack(blocks_of(4), {.seen = true, .positions = std::move(positions)});
    EXPECT_NO_LEAK(report);
    return report.unrestarted_positions();
  };
  EXPECT_THAT(unrestarted(kRestarting), ElementsAre());
  EXPECT_THAT(unrestarted({2, 3, 4, 5, 2, 3, 4, 5, 2, 3, 4, 5}), ElementsAre());
  EXPECT_THAT(unrestarted({0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7}), ElementsAre(2));
  EXPECT_THAT(unrestarted({}), ElementsAre(1, 2));
}

TEST(LeakReport, AFailureShowsTheMatrixTheCauseAndTheFix) {
  const LeakReport report = pack(causal, {.seen = true, .real = kOnes, .positions = kRestarting});
  // 4 arrives at each earlier token, and 4, 3, 2, 1 at a sequence's own: √(64 / 30) = 1.46.
  EXPECT_EQ(check_no_leak(report).message,
            R"(Expected: no sequence's loss reaches another sequence, a future token or padding
  Actual: 2 of 3 losses reach other sequences, with up to 1.5 of the gradient on their own tokens

  loss of   into 0   into 1   into 2   future  padding
    seq 0        1        0        0        0        0
    seq 1      1.5        1        0        0        0
    seq 2      1.5      1.5        1        0        0
Cause: the position ids restart, but beside a padding mask, even one of all ones, they do not separate documents: sequence 1 reaches sequence 0, and leaks go back through the whole pack.
  Fix: leave the attention mask out for packed rows, or pass a block-diagonal one.)");
}

TEST(LeakReport, ALargeBatchShowsItsWorstRows) {
  LinkedRun model({std::vector<int64_t>(100, 2)});
  const LeakReport report = model.run(model.joined(), 200, [](int from, int into) {
    return blocks_of(2)(from, into) + (from == 140 && into == 7);
  });
  EXPECT_THAT(report.table(), HasSubstr("seq 70        1     0.45    seq 3"));
  EXPECT_LT(report.table().size(), 700);
}

TEST(LeakAssertions, PassOnlyOnExactZero) {
  EXPECT_NO_LEAK(pack(blocks_of(4)));
  ASSERT_NO_LEAK(pack(causal, {}, {.documents_attend = true}));
  EXPECT_THAT(pack(blocks_of(4)), HasNoLeak());
  EXPECT_THAT(pack(causal), testing::Not(HasNoLeak()));
  EXPECT_NONFATAL_FAILURE(EXPECT_NO_LEAK(pack(causal)) << "my note", "my note");
  EXPECT_FATAL_FAILURE(ASSERT_NO_LEAK(pack(causal)), "Value of: pack(causal)");
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(pack(causal), HasNoLeak()), "Fix: pass position ids");
  EXPECT_NONFATAL_FAILURE(EXPECT_NO_LEAK(unread()), "no reading");
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(unread(), testing::Not(HasNoLeak())), "no reading");
}

TEST(LeakJson, KeepsEverything) {
  for (const LeakReport& report :
       {pack(blocks_of(4)), unread(),
        pack(causal, {.seen = true}, {.attending_groups = {{0, 1}}, .token_map = true})}) {
    const LeakReport loaded = LeakReport::from_json(report.to_json());
    EXPECT_EQ(loaded.to_json(), report.to_json());
    EXPECT_EQ(check_no_leak(loaded).message, check_no_leak(report).message);
    EXPECT_EQ(loaded.token_map(), report.token_map());
  }
}

TEST(LeakJson, OpensVersionOne) {
  const LeakReport report = LeakReport::load(TEST_DATA "/leaks_v1.json");
  EXPECT_THAT(report.lengths(), ElementsAre(2, 2, 1));
  EXPECT_EQ(report.matrix()[1][0], 0.75);
  EXPECT_EQ(detail::leak_panel(report).versions.at("libtorch"), "2.14.1");
  EXPECT_EQ(report.max_leak(), 0.5);
  EXPECT_EQ(main_cause(report), "attended-padding");
}

TEST(LeakJson, BecomesAnExportForThePage) {
  const json exported = json::parse(saved_as_export(pack(causal).to_json(), "mine", {}));
  EXPECT_EQ(exported["leak"]["panels"][0]["causes"][0]["id"], "no-boundaries");
}

TEST(LeakJson, RefusesDamage) {
  const auto refused = [](const char* member, const json& value, const char* words) {
    json saved = json::parse(pack(causal).to_json());
    saved[member] = value;
    EXPECT_THAT([&] { LeakReport::from_json(saved.dump()); },
                ThrowsMessage<std::invalid_argument>(HasSubstr(words)));
  };
  refused("format", "other", "not a Token X-ray leak report");
  refused("schemaVersion", 2, "reads up to 1");
  refused("lengths", {4, 4}, "\"matrix\" must match");
  refused("lengths", {4, 4, 1e30}, "whole numbers");
  refused("future", {0, -1, 0}, "0 or more");
  refused("declared", json::parse("[[], [7], []]"), "from 0 to 2");
  refused("tokenMap", json::parse("[[1]]"), "\"tokenMap\" must match");
  refused("causes", json::array(), "\"causes\"");
  refused("notes", 3, "damaged");
  EXPECT_THROW(LeakReport::from_json("[1, 2"), std::invalid_argument);
}

TEST(LeakPanel, IsSurprisedByAnyOtherReading) {
  using Cells = std::vector<std::pair<int, int>>;
  const LeakReport report = pack(causal);
  const auto surprise = [&](const LeakExpectation& e) { return leak_panel(report, e).surprise; };
  EXPECT_EQ(surprise({"no-boundaries", Cells{{1, 0}, {2, 0}, {2, 1}}, 8}), "");
  EXPECT_THAT(surprise({}), HasSubstr("expected a pass"));
  EXPECT_THAT(surprise({"no-boundaries", Cells{{1, 0}}}), HasSubstr("2 not to reach sequence 0"));
  EXPECT_THAT(surprise({"no-boundaries", {}, 3}), HasSubstr("reach of 3"));

  const json exported = json::parse(export_json({leak_panel(report), leak_panel(unread())}));
  EXPECT_DOUBLE_EQ(exported["leak"]["panels"][0]["maxLeak"], std::sqrt(64.0 / 30));
  EXPECT_TRUE(exported["leak"]["panels"][1]["maxLeak"].is_null());
}

}  // namespace
}  // namespace xray::detail
