// No false alarms and no false passes. TOKEN_XRAY_PAIRS=10000 makes this the long run.
#include "tests/scenarios/random_loop.hpp"

#include <gtest/gtest.h>

#include <cstdlib>
#include <map>

#include "token_xray/verdict.hpp"

namespace random_loop {
namespace {

/// The largest error that the verdict's blind spots excuse for this fault.
double excused(const xray::Verdict& verdict, const std::string& fault) {
  double bound = 0;
  for (const std::string& spot : verdict.blind_spots) {
    const bool applies = spot.find("in a single weight") != std::string::npos ||
                         (fault == "z-loss" && spot.find("z-loss") != std::string::npos);
    if (applies) bound = std::max(bound, std::stod(spot.substr(spot.find("less than ") + 10)));
  }
  return bound;
}

struct Tally {
  int right = 0;
  int caught = 0;
  int blind = 0;
  double worst_right = 0;
  double smallest_caught = INFINITY;
  double largest_passed = 0;
};

TEST(RandomLoops, RightOnesPassAndFaultsAreCaughtOrNamedAsBlindSpots) {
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
    Loop faulty = with_fault(loop, random);
    Result wrong = run(faulty);
    while (wrong.error < 1e-12) wrong = run(faulty = with_fault(loop, random));
    const xray::Verdict verdict = xray::check_token_mean(wrong.report);
    if (!verdict.passed()) {
      ++tally.caught;
      ++caught[faulty.fault];
      tally.smallest_caught = std::min(tally.smallest_caught, wrong.error);
      continue;
    }
    tally.largest_passed = std::max(tally.largest_passed, wrong.error);
    // In the fine types, the step's own rounding blurs the edge of the tolerance by a few percent.
    if (wrong.error <= 1.05 * verdict.tolerance) continue;
    ++tally.blind;
    EXPECT_LE(wrong.error, excused(verdict, faulty.fault))
        << "seed " << seed << ": " << faulty << "\n"
        << verdict.message;
  }
  EXPECT_EQ(caught.size(), kFaults.size() - 1) << "a fault was never caught";
  std::puts(
      "| type | right loops passed | their worst error | faults caught | smallest caught | "
      "largest passed | passed above the tolerance, and named |");
  for (const auto& [name, tally] : tallies) {
    std::printf("| %s | %d | %.1e | %d | %.1e | %.1e | %d |\n", name.c_str(), tally.right,
                tally.worst_right, tally.caught, tally.smallest_caught, tally.largest_passed,
                tally.blind);
  }
}

}  // namespace
}  // namespace random_loop
