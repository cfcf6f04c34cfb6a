// No false alarms and no false passes. TOKEN_XRAY_PAIRS=10000 makes this the long run.
#include "tests/scenarios/random_loop.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "token_xray/verdict.hpp"
#include "xray/report/reading.hpp"

namespace random_loop {
namespace {

struct Tally {
  int right = 0;
  int caught = 0;
  double worst_right = 0;
  double smallest_caught = INFINITY;
  double largest_passed = 0;
};

TEST(RandomLoops, SmoothingThatUnderflowsInFloat16IsNoFault) {
  std::mt19937_64 random(5029);
  const Loop loop = right_loop(random);
  ASSERT_EQ(loop.type, "autocast16");
  ASSERT_GT(loop.options.label_smoothing, 0);
  const xray::Verdict verdict = xray::check_token_mean(run(loop).report);
  EXPECT_TRUE(verdict.passed()) << verdict.message;
}

TEST(RandomLoops, RightOnesPassAndFaultsAreCaught) {
  const char* asked = std::getenv("TOKEN_XRAY_PAIRS");
  const int pairs = asked == nullptr ? 250 : std::stoi(asked);
  std::map<std::string, Tally> tallies;
  std::map<std::string, int> caught;
  for (int seed = 0; seed < pairs; ++seed) {
    std::mt19937_64 random(seed);
    const Loop loop = right_loop(random);
    const Result right = run(loop);
    ASSERT_LT(right.error, 1e-12) << loop;
    const xray::Verdict passed = xray::check_token_mean(right.report);
    EXPECT_TRUE(passed.passed()) << "seed " << seed << ": " << loop << "\n" << passed.message;
    Tally& tally = tallies[loop.type + (right.reuses_ids ? ", reused ids" : ", unique ids")];
    tally.right += passed.passed();
    tally.worst_right = std::max(tally.worst_right, passed.max_deviation);

    // A fault that changes nothing in this loop, such as scored padding in a pack, is drawn again.
    const auto draw = seed % 4 == 0 ? with_small_factor : with_fault;
    Loop faulty = draw(loop, random);
    Result wrong = run(faulty);
    while (wrong.error < 1e-12) wrong = run(faulty = draw(loop, random));
    const xray::Verdict verdict = xray::check_token_mean(wrong.report);
    if (!verdict.passed()) {
      ++tally.caught;
      ++caught[faulty.fault];
      tally.smallest_caught = std::min(tally.smallest_caught, wrong.error);
      continue;
    }
    tally.largest_passed = std::max(tally.largest_passed, wrong.error);
    // In the fine types, the step's own rounding blurs the edge of the tolerance by a few percent.
    const bool half = xray::detail::is_half(wrong.report.reading().precision);
    EXPECT_LE(wrong.error, half ? 0.999 * 2e-3 : 1.05 * verdict.tolerance)
        << "seed " << seed << ": " << faulty << "\n"
        << verdict.message;
  }
  EXPECT_EQ(caught.size(), kFaults.size() - 1) << "a fault was never caught";
  std::puts(
      "| type | right loops passed | their worst error | faults caught | smallest caught | "
      "largest passed |");
  for (const auto& [name, tally] : tallies) {
    std::printf("| %s | %d | %.1e | %d | %.1e | %.1e |\n", name.c_str(), tally.right,
                tally.worst_right, tally.caught, tally.smallest_caught, tally.largest_passed);
  }
}

}  // namespace
}  // namespace random_loop
