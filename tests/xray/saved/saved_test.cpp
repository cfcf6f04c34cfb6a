// What `token-xray page` reads: exports and saved reports, sound and damaged.
#include "xray/saved/saved.hpp"

#include <gmock/gmock.h>

#include <filesystem>

#include "tests/intended/refusal.hpp"
#include "xray/panels/panel.hpp"
#include "xray/report/json.hpp"
#include "xray/support/files.hpp"

namespace xray::detail {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;

const std::filesystem::path kData = TEST_DATA;

/// Two sequences with 3 and 2 targets, so a token mean is 0.2 each.
Reading reading_of(Weights weights) {
  return {.lengths = {4, 3},
          .targets = {3, 2},
          .seen_lengths = {4, 3},
          .runs = {{{1, 4}}, {{1, 3}}},
          .weights = std::move(weights),
          .rounding = {0, 0},
          .tolerance = 1e-9};
}

Json panel_of(const Reading& reading, const std::optional<std::string>& objective = {}) {
  const std::string saved = make_report(reading).to_json();
  return Json::parse(saved_as_export(saved, "report", objective))["aggregation"]["panels"][0];
}

TEST(Saved, MisweightedTargetsAreThoseBeyondTheTolerance) {
  const Json panel = panel_of(reading_of({{0.3, 0.2 * (1 + 5e-10), 0.2 * (1 + 2e-9)}, {0, 0}}));
  EXPECT_EQ(panel["verdict"], "fail");
  EXPECT_EQ(panel["misweighted"].dump(), "[[[0,1],[2,3]],[[0,2]]]");
  EXPECT_EQ(panel_of(reading_of({{0.2, 0.2, 0.2}, {0.2, 0.2}}))["misweighted"].dump(), "[[],[]]");
}

TEST(Saved, AnUnknownScaleMisweightsNothing) {
  Reading reading = reading_of({{3, 3, 3}, {3, 3}});
  reading.shape_only = true;
  reading.findings = {{"several-updates", "", ""}};
  const Json panel = panel_of(reading);
  EXPECT_EQ(panel["verdict"], "fail");
  EXPECT_EQ(panel["misweighted"].dump(), "[[],[]]");
}

TEST(Saved, AReportIsHeldAgainstTheNamedObjectiveThenItsOwnThenTheTokenMean) {
  Reading reading = reading_of({{1. / 6, 1. / 6, 1. / 6}, {0.25, 0.25}});
  EXPECT_EQ(panel_of(reading)["verdict"], "fail");
  EXPECT_THAT(panel_of(reading)["objective"].dump(), HasSubstr("assumed"));
  EXPECT_EQ(panel_of(reading, "sequence-mean")["verdict"], "pass");
  EXPECT_EQ(panel_of(reading, "pure-rescaling")["verdict"], "pass");
  EXPECT_REFUSED("but is 'mean'", panel_of(reading, "mean"));

  reading.objective = Objective(reading.weights, "mine");
  EXPECT_EQ(panel_of(reading)["verdict"], "pass");
  EXPECT_EQ(panel_of(reading)["objective"], "mine");
  EXPECT_EQ(panel_of(reading, "token-mean")["verdict"], "fail");

  reading.objective = Objective({{1, 0, 0}, {0, 0}});
  reading.objective->rivals = {{{"my-rival", "", ""}, reading.weights}};
  EXPECT_EQ(panel_of(reading)["causes"][0]["id"], "my-rival");
}

class SavedExport : public testing::Test {
 protected:
  /// The fixture with one value replaced.
  std::string with(const std::string& pointer, const Json& value) const {
    Json changed = Json::parse(saved);
    changed[Json::json_pointer(pointer)] = value;
    return changed.dump();
  }

  const std::string saved = read_file(kData / "export_v1.json");
};

TEST_F(SavedExport, OfVersion1ComesThroughUnchanged) {
  EXPECT_EQ(Json::parse(saved_as_export(saved)), Json::parse(saved));
  EXPECT_EQ(saved_as_export("\xEF\xBB\xBF" + saved + "\r\n"), saved_as_export(saved));
  EXPECT_THAT(saved_as_export(with("/versions/token-xray", "0.0.7")), HasSubstr("0.0.7"));
  EXPECT_REFUSED("already judged", saved_as_export(saved, "", "token-mean"));
}

TEST_F(SavedExport, KeepsWordsAndMembersThatThisReleaseDoesNotKnow) {
  for (const char* member : {"kind", "verdict", "addedLater"}) {
    for (const char* word : {"nightly", "", "PASS", "other"}) {
      const std::string changed = with(text("/leak/panels/0/", member), word);
      EXPECT_EQ(saved_as_export(changed), changed + "\n") << member << " " << word;
    }
  }
  const Panel panel = panels_from_json(with("/aggregation/panels/0/verdict", "PASS"))[0];
  EXPECT_EQ(panel.verdict, PanelVerdict::other);
  EXPECT_EQ(panel.section, Section::weights);
}

TEST_F(SavedExport, CutShortIsRefused) {
  for (size_t size = 1; size < saved.rfind('}'); size += 197) {
    EXPECT_REFUSED("cut short", saved_as_export(saved.substr(0, size)));
  }
  EXPECT_REFUSED("empty", saved_as_export(" \n"));
}

TEST_F(SavedExport, OfAnotherVersionIsRefused) {
  EXPECT_REFUSED("schemaVersion 2, but this release reads up to 1",
                 saved_as_export(with("/schemaVersion", 2)));
  EXPECT_REFUSED("Upgrade", saved_as_export(R"({"schemaVersion": 2, "sections": []})"));
  for (const Json& version : {Json(0), Json("1"), Json(1.5), Json()}) {
    EXPECT_REFUSED("no valid schemaVersion", saved_as_export(with("/schemaVersion", version)));
  }
}

TEST_F(SavedExport, ThatIsDamagedNamesThePanelAndMember) {
  const std::vector<std::tuple<std::string, std::string, Json>> damages{
      {"aggregation", "title", 5},          {"aggregation", "causes/0", "x"},
      {"aggregation", "maxDeviation", "0"}, {"aggregation", "lengths/0", 1e300},
      {"aggregation", "measured/0/0", "1"}, {"aggregation", "intended/0", Json::array()},
      {"aggregation", "runs/0/0/1", 99},    {"aggregation", "misweighted/0/0", {0, 99}},
      {"aggregation", "split/0/0/0", 99},   {"aggregation", "unintended/0", 1},
      {"aggregation", "notes", "x"},        {"aggregation", "verdict", 1},
      {"leak", "matrix/0/0", -1},           {"leak", "future", Json::array()},
      {"leak", "declared/0/0", 99},         {"leak", "tokenMap", {{1}}}};
  for (const auto& [section, path, value] : damages) {
    const std::string member = path.substr(0, path.find('/'));
    EXPECT_REFUSED(text("panel 0 of the export's \"", section, "\" is damaged: \"", member, "\""),
                   saved_as_export(with(text("/", section, "/panels/0/", path), value)));
  }
  EXPECT_REFUSED("has no \"id\"", saved_as_export(with("/leak/panels/0", 1)));
  EXPECT_REFUSED("but the limit is",
                 saved_as_export(with("/aggregation/panels/0/lengths", {9'000'000, 9'000'000})));
}

// The fuzzer found that 1e200, 1e308 and -2^64 were converted to int, which is undefined.
TEST(Saved, AReportsCountsAndIndicesMustBeWholeNumbersInRange) {
  const Json saved = Json::parse(read_file(kData / "report_v1.json"));
  const auto with = [&](const std::string& pointer, const Json& value) {
    Json changed = saved;
    changed[Json::json_pointer(pointer)] = value;
    return Report::from_json(changed.dump());
  };
  for (const char* pointer :
       {"/lengths/0", "/seenLengths/0", "/runs/0/0/1", "/pooled/0/0", "/split/0/0/0",
        "/passPositions/0", "/unintended/0/sequence", "/unintended/0/position",
        "/unintended/0/places", "/unintended/0/inputId", "/unintended/0/targetId",
        "/unintendedTotals/boundary/places"}) {
    for (const Json& value : Json{1e200, -1e308, -0x1p64, 1.5, -2, 4'294'967'297, true}) {
      EXPECT_REFUSED("must hold whole numbers", with(pointer, value)) << pointer << " " << value;
    }
  }
  EXPECT_REFUSED("too many places",
                 with("/unintendedTotals/other", {{"places", 2'147'483'647}, {"weight", 1}}));
  EXPECT_REFUSED("but the limit is", with("/seenLengths", {9'000'000, 9'000'000, 3, 12}));
}

TEST(Saved, WholeNumbersMayBeWrittenWithAPoint) {
  for (const char* name : {"export_v1.json", "report_v1.json", "leaks_v1.json"}) {
    const std::string saved = read_file(kData / name);
    Json pointed = Json::parse(saved);
    const Json leaves = pointed.flatten();
    for (const auto& [pointer, value] : leaves.items()) {
      if (value.is_number()) pointed[Json::json_pointer(pointer)] = value.get<double>();
    }
    ASSERT_THAT(pointed.dump(), HasSubstr("\"schemaVersion\":1.0"));
    EXPECT_EQ(Json::parse(saved_as_export(pointed.dump())), Json::parse(saved_as_export(saved)));
  }
}

TEST(Saved, ADamagedReportNamesTheMember) {
  for (const auto& [name, member, rest] : {std::tuple("report_v1.json", "weights", "/0/0"),
                                           {"report_v1.json", "unintended", "/0/kind"},
                                           {"report_v1.json", "minCos", ""},
                                           {"leaks_v1.json", "causes", "/0/text"},
                                           {"leaks_v1.json", "matrix", "/0/0"}}) {
    Json saved = Json::parse(read_file(kData / name));
    saved[Json::json_pointer(text("/", member, rest))] = Json::object();
    EXPECT_REFUSED(text("is damaged: in \"", member, "\""), saved_as_export(saved.dump()));
    saved.erase(member);
    EXPECT_REFUSED(text("it has no \"", member, "\""), saved_as_export(saved.dump()));
  }
}

TEST(Saved, ForeignJsonIsRefused) {
  for (const char* json :
       {"[]", "7", "null", R"({"name": "x"})", R"({"format": "x"})", R"({"schemaVersion": 1})",
        R"({"schemaVersion": 1, "aggregation": 1})"}) {
    EXPECT_REFUSED("not a Token X-ray", saved_as_export(json)) << json;
  }
  EXPECT_REFUSED("UTF-16", saved_as_export("\xFF\xFE{"));
}

TEST(Saved, NestingIsLimited) {
  const auto nested = [](int depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_REFUSED("not a Token X-ray", saved_as_export(nested(32)));
  EXPECT_REFUSED("more than 32 levels", saved_as_export(nested(33)));
  EXPECT_REFUSED("more than 32 levels", saved_as_export(nested(1'000'000)));
}

}  // namespace
}  // namespace xray::detail
