#include <gmock/gmock.h>

#include <set>

#include "scenarios/collate.hpp"
#include "scenarios/weights.hpp"

namespace xray::scenarios {
namespace {

TEST(Scenarios, EachReadsAsExpected) {
  std::set<std::string> ids;
  for (const Scenario& scenario : all()) {
    const detail::Panel panel = run(scenario);
    EXPECT_EQ(panel.surprise, "") << scenario.id;
    EXPECT_TRUE(ids.insert(scenario.id).second) << scenario.id << " is registered twice";
    if (scenario.kind == detail::PanelKind::reference) {
      EXPECT_EQ(panel.verdict, detail::PanelVerdict::pass) << scenario.id;
    }
  }
}

TEST(Scenarios, AnotherReadingThanTheExpectedOneIsASurprise) {
  const auto doubled = [](Probe& model, const Sequences& sequences) {
    const Collated batch = pad(sequences);
    (2 * model.loss(batch.ids, batch.labels)).backward();
  };
  const auto surprise = [&](const detail::Expectation& expected) {
    return against_token_mean(doubled, expected)().surprise;
  };
  const Weights twice = intended::fixed_denominator(kTargets, 24);
  EXPECT_EQ(surprise({"accumulation-factor", twice}), "");
  EXPECT_NE(surprise({}), "");
  EXPECT_NE(surprise({"world-factor", twice}), "");
  EXPECT_NE(surprise({"accumulation-factor", intended::fixed_denominator(kTargets, 25)}), "");
}

}  // namespace
}  // namespace xray::scenarios
