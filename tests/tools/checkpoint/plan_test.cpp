#include "tools/command/checkpoint/plan.hpp"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/intended/refusal.hpp"

namespace xray::checkpoint {
namespace {

using Json = nlohmann::json;

std::string changed_plan(const std::string& pointer, const Json& value) {
  Json json = Json::parse(plan_json(make_plan({5, 9, 3})));
  json[Json::json_pointer(pointer)] = value;
  return json.dump();
}

TEST(PlanFile, KeepsEveryValue) {
  const Plan plan = make_plan({700, 1, 90});
  const Plan loaded = plan_from_json(plan_json(plan));
  EXPECT_EQ(loaded.sequences, plan.sequences);
  EXPECT_EQ(loaded.planted.carrier, plan.planted.carrier);
  EXPECT_EQ(loaded.planted.logits, plan.planted.logits);
  EXPECT_EQ(loaded.fine_shift, plan.fine_shift);
}

TEST(PlanFile, SurvivesAWindowsEditor) {
  const Plan plan = make_plan({5, 9, 3});
  const std::string saved = "\xef\xbb\xbf" + Json::parse(plan_json(plan)).dump(2) + "\r\n";
  EXPECT_EQ(plan_from_json(saved).sequences, plan.sequences);
}

TEST(PlanFile, ThatIsCutShortForeignOrTooNewIsRefused) {
  EXPECT_REFUSED("cut short", plan_from_json(plan_json(make_plan({5})).substr(0, 99)));
  EXPECT_REFUSED("empty", plan_from_json(""));
  EXPECT_REFUSED("not a Token X-ray plan", plan_from_json(R"({"schemaVersion": 1})"));
  EXPECT_REFUSED("not a Token X-ray plan", plan_from_json("[]"));
  EXPECT_REFUSED("Upgrade", plan_from_json(changed_plan("/schemaVersion", 2)));
  EXPECT_REFUSED("nested more than 32", plan_from_json(std::string(100'000, '[')));
}

TEST(PlanFile, ThatWasEditedIsRefused) {
  for (const auto& [pointer, value, words] :
       std::vector<std::tuple<std::string, Json, std::string>>{
           {"/sequences/0/0", 2, "fingerprint"},
           {"/logits/0", 0.125, "fingerprint"},
           {"/fineShift", 1, "fingerprint"},
           {"/sequences/0/0", 8000, "out of range"},
           {"/sequences/0/0", 14.5, "whole numbers"},
           {"/sequences/0", Json::array(), "at least 1"},
           {"/carriers/0", 7, "out of range"},
           {"/carriers", Json::array(), "out of range"},
           {"/logits/0", 1e300, "out of range"},
           {"/logits", "none", "damaged"}}) {
    SCOPED_TRACE(pointer);
    EXPECT_REFUSED(words, plan_from_json(changed_plan(pointer, value)));
  }
}

}  // namespace
}  // namespace xray::checkpoint
