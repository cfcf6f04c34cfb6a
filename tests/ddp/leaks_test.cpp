#include "tests/ddp/steps.hpp"
#include "token_xray/gtest.hpp"

namespace {

using testing::HasSubstr;

/// Each rank packs its sequences into one row, and all but `forgetful` mark where they start.
xray::RankStep packed(int forgetful) {
  return [forgetful](xray::Probe& model, const xray::Sequences& all, xray::Rank& rank) {
    xray::Ddp ddp(model, rank);
    std::vector<torch::Tensor> ids, positions;
    for (const xray::Sequences& micro : rank.microbatches(all)) {
      for (const auto& sequence : micro) {
        ids.push_back(torch::tensor(sequence));
        positions.push_back(torch::arange(std::ssize(sequence)));
      }
    }
    // A rank without sequences runs padding, to take part in the reduction.
    const bool idle = ids.empty();
    const torch::Tensor row =
        (idle ? torch::zeros(2, torch::kInt64) : torch::cat(ids)).unsqueeze(0);
    xray::Inputs inputs;
    if (!idle && rank.index() != forgetful)
      inputs.position_ids = torch::cat(positions).unsqueeze(0);
    // If the extra backward passes ran this hook, the ranks would fall out of step.
    for (const torch::Tensor& weight : model.parameters()) {
      weight.register_hook([&](const torch::Tensor&) { static_cast<void>(rank.sum(1)); });
    }
    (ddp.loss(row, row, inputs) * (idle ? 0 : 1)).backward();
  };
}

const xray::Ranks kOneIdle{.split = {{{0, 1}}, {{2, 3}}, {{}}}};

TEST(MeasureDdpLeaks, PassesARightStepThoughOneRankHasNoSequences) {
  const xray::LeakReport report = xray::measure_ddp_leaks(packed(-1), {5, 7, 4, 9}, kOneIdle);
  EXPECT_NO_LEAK(report);
  EXPECT_THAT(xray::check_no_leak(report).blind_spots, testing::IsEmpty());
}

TEST(MeasureDdpLeaks, FindsALeakOnOneRank) {
  const xray::LeakReport report = xray::measure_ddp_leaks(packed(1), {5, 7, 4, 9}, kOneIdle);
  const xray::Verdict verdict = xray::check_no_leak(report);
  EXPECT_EQ(verdict.outcome, xray::Outcome::fail);
  EXPECT_EQ(verdict.causes.at(0).id, "no-boundaries");
  EXPECT_THAT(verdict.message, HasSubstr("The leaks are on rank 1."));
  EXPECT_EQ(report.matrix()[1][0], 0);
  EXPECT_GT(report.matrix()[3][2], 0);
}

}  // namespace
