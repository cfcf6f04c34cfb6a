#include "tests/ddp/steps.hpp"
#include "token_xray/gtest.hpp"

namespace {

TEST(MeasureDdpUpdate, ReplicasThatApplyOneGradientDifferentlyFailAtTheUpdate) {
  const auto step = [](xray::Probe& model, const xray::Sequences& all, xray::Rank& rank,
                       torch::optim::Optimizer& optimizer) {
    steps::token_mean(model, all, rank);
    optimizer.step();
    if (rank.index() == 0) return;
    for (const torch::Tensor& weight : model.parameters()) {
      if (weight.grad().defined()) weight.data().sub_(weight.grad());
    }
  };
  const xray::Update update = xray::measure_ddp_update(step, {5, 9, 3, 12});
  EXPECT_TOKEN_MEAN(update.gradient());
  const xray::UpdateVerdict verdict = xray::check_update(update);
  EXPECT_EQ(verdict.causes.at(0).id, "ranks-disagree");
  EXPECT_EQ(verdict.enters, xray::Stage::update);
}

TEST(MeasureDdpEpoch, CountsHowOftenAllRanksTogetherTrainEachSequence) {
  const auto in_windows_of_four = [](size_t stride) {
    return [stride](xray::Probe& model, const xray::Sequences& all, xray::Rank& rank,
                    torch::optim::Optimizer& optimizer) {
      for (size_t start = 0; start < all.size(); start += stride) {
        const xray::Sequences window(all.begin() + start,
                                     all.begin() + std::min(start + 4, all.size()));
        steps::token_mean(model, window, rank);
        optimizer.step();
        optimizer.zero_grad();
      }
    };
  };
  const std::vector lengths{5, 9, 3, 12, 7, 4};
  const xray::Epoch right = xray::measure_ddp_epoch(in_windows_of_four(4), lengths);
  EXPECT_EPOCH(right);
  EXPECT_THAT(right.updates().at(1).sequences(), testing::ElementsAre(4, 5));
  const xray::Epoch overlapping = xray::measure_ddp_epoch(in_windows_of_four(2), lengths);
  EXPECT_THAT(overlapping.times_trained(), testing::ElementsAre(1, 1, 2, 2, 2, 2));
  EXPECT_EQ(xray::check_epoch(overlapping).causes.at(0).id, "repeated-sequences");
}

}  // namespace
