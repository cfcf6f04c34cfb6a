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

}  // namespace
