// One update, read from the change in the weights.
#include <gtest/gtest-spi.h>

#include "tests/probe_model/update_steps.hpp"

namespace {

using namespace steps;
using testing::Contains;
using testing::HasSubstr;
using torch::optim::SGDOptions;

std::string measured(const xray::Step& step, const xray::LoopOptions& updating = {},
                     const xray::Options& options = {}) {
  return told(xray::check_update(xray::measure_update(step, kShort, updating, options)));
}

void step(xray::Probe& model, const xray::Sequences& sequences, torch::optim::Optimizer& sgd) {
  token_mean(model, sequences);  // your batching, loss and backward
  sgd.step();
}

TEST(Trainer, AppliesATokenMean) { EXPECT_UPDATE(xray::measure_update(step, {5, 9, 3, 12})); }

TEST(Update, ShowsBothReadings) {
  const xray::Update read = xray::measure_update(update, kShort, {.lr = 3e-5});
  EXPECT_TRUE(read.optimizer_seen());
  EXPECT_TOKEN_MEAN(read.gradient());
  EXPECT_TOKEN_MEAN(read.applied());
  EXPECT_NEAR(read.applied().weights()[3][10], 1. / 25, 1e-12);
  EXPECT_THAT(read.table(), HasSubstr("    3       11            1.00            1.00"));
  EXPECT_THAT(read, xray::IsRightUpdate());
  EXPECT_THAT(read,
              testing::Not(xray::IsRightUpdate(xray::intended::sequence_mean({4, 8, 2, 11}))));
}

TEST(Update, ARightStepPassesInEveryTypeAndAWrongOneFails) {
  const auto divided_twice = [](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    for (const auto& sequence : sequences) backward(model, sequence, 4 * targets(sequences));
    optimizer.step();
  };
  for (const xray::Options& options : std::vector<xray::Options>{{},
                                                                 {.dtype = torch::kFloat32},
                                                                 {.dtype = torch::kBFloat16},
                                                                 {.dtype = torch::kFloat16},
                                                                 {.autocast = torch::kBFloat16}}) {
    for (const auto& lengths : {kShort, kLong}) {
      SCOPED_TRACE(testing::Message() << options.dtype.value_or(torch::kFloat64) << lengths[0]);
      EXPECT_UPDATE(xray::measure_update(update, lengths, {.lr = 0.7}, options));
      EXPECT_UPDATE(xray::measure_update(update, lengths, {.clipping = true}, options));
      EXPECT_EQ(told(xray::check_update(xray::measure_update(divided_twice, lengths, {}, options))),
                "accumulation-factor at gradient");
    }
  }
}

TEST(Update, WeightDecayAndAFirstStepOfMomentumChangeNothing) {
  const auto own = with_own(SGDOptions(0.3).weight_decay(0.1).momentum(0.9), 4);
  EXPECT_EQ(measured(own, {.lr = 0.3}), "pass");
  EXPECT_EQ(measured(own, {.lr = 0.3}, {.dtype = torch::kFloat32}), "pass");
  EXPECT_EQ(measured([](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
              token_mean(model, sequences);
              for (const torch::Tensor& weight : model.parameters()) weight.data().mul_(0.99);
              optimizer.step();
            }),
            "pass");
  EXPECT_FALSE(xray::measure_update(own, kShort, {.lr = 0.3}).optimizer_seen());
}

TEST(Update, ASumMayBeDividedAfterBackward) {
  const auto divided_by = [](double count) {
    return [=](Probe& model, const Sequences& sequences) {
      for (const auto& sequence : sequences) backward(model, sequence, 1);
      for (const torch::Tensor& weight : model.parameters()) {
        if (weight.grad().defined()) weight.data().sub_(weight.grad() / count);
      }
    };
  };
  EXPECT_EQ(measured(divided_by(25), {.lr = 1}), "pass");
  EXPECT_EQ(measured(divided_by(29), {.lr = 1}), "count-before-shift at update");
}

TEST(Update, SaysAtWhichStageAFaultEnters) {
  const auto mean_of_means = [](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    for (const Sequences& pair : windows(sequences, 2)) {
      for (const auto& sequence : pair) backward(model, sequence, 2 * targets(pair));
    }
    optimizer.step();
  };
  EXPECT_NONFATAL_FAILURE(EXPECT_UPDATE(xray::measure_update(mean_of_means, kShort)),
                          "Enters: at the gradient; the gradient that the optimizer was handed is "
                          "already wrong.");
  EXPECT_NONFATAL_FAILURE(
      EXPECT_UPDATE(xray::measure_update(with_own(SGDOptions(0.2), 4), kShort, {.lr = 0.1})),
      "Enters: at the update; the sum of the backward passes is right.");
  EXPECT_EQ(measured(with_own(SGDOptions(0.2), 4), {.lr = 0.1}), "update-factor at update");
}

TEST(Update, NoneOrSeveralFail) {
  EXPECT_EQ(measured(token_mean), "gradient-never-applied at update");
  EXPECT_EQ(measured(in_pairs(update)), "several-updates at update");
  const auto early = [](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    for (const auto& sequence : sequences) {
      if (sequence == sequences.back()) optimizer.step();
      backward(model, sequence, targets(sequences));
    }
  };
  EXPECT_EQ(measured(early), "gradient-never-applied at update");
}

TEST(Update, AHeadThatIsLeftOutFails) {
  const auto without_head = [](Probe& model, const Sequences& sequences) {
    std::vector<torch::Tensor> weights = model.parameters();
    std::erase_if(weights, [&](const torch::Tensor& w) { return w.is_same(model.head_weight()); });
    torch::optim::SGD optimizer(weights, 1);
    update(model, sequences, optimizer);
  };
  EXPECT_EQ(measured(without_head, {.lr = 1}), "head-update at update");
  const auto coarse = xray::measure_update(update, kShort, {}, {.dtype = torch::kFloat32});
  EXPECT_THAT(xray::check_update(coarse).blind_spots, Contains("the head's update"));
}

TEST(Update, ClippingInsideAccumulationFailsInOneRunOrInTwo) {
  const auto clips = [](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    for (const auto& sequence : sequences) {
      backward(model, sequence, targets(sequences));
      torch::nn::utils::clip_grad_norm_(model.parameters(), 1);
    }
    optimizer.step();
  };
  EXPECT_EQ(measured(clips), "clipped-early at gradient");
  EXPECT_EQ(measured(clips, {.clipping = true}), "clipped-inside-accumulation at gradient");
}

TEST(Update, WhatCannotBeReadIsNoReading) {
  EXPECT_EQ(measured(with_own(SGDOptions(0.1), 4)), "no reading: unknown-rate");
  EXPECT_EQ(measured(with_own<torch::optim::Adam>(torch::optim::AdamOptions(0.1), 4), {.lr = 0.1}),
            "no reading: not-sgd");
  EXPECT_EQ(measured(update, {.lr = 1e-5}, {.dtype = torch::kFloat16}), "no reading: too-coarse");
  EXPECT_EQ(measured([](Probe&, const Sequences&) {}), "no reading: no-gradient");
  EXPECT_EQ(measured([](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
              optimizer.param_groups()[0].options().set_lr(0);
              update(model, sequences, optimizer);
            }),
            "no reading: zero-rate");
  EXPECT_EQ(measured([](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
              model.head_weight().data().mul_(2);
              update(model, sequences, optimizer);
            }),
            "no reading: weights-changed");
  EXPECT_EQ(measured([](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
              for (const torch::Tensor& weight : model.parameters()) weight.data().normal_();
              update(model, sequences, optimizer);
            }),
            "no reading: weights-changed");
  EXPECT_EQ(measured([](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
              optimizer.param_groups()[0].params()[0].requires_grad_(false);
              update(model, sequences, optimizer);
            }),
            "no reading: frozen-embedding");
}

TEST(Update, BadInputIsRefusedAndTheStepsExceptionPassesThrough) {
  for (const double lr : {0.0, -1.0, std::nan("")}) {
    EXPECT_THAT([&] { xray::measure_update(update, kShort, {.lr = lr}); },
                testing::ThrowsMessage<std::invalid_argument>(
                    HasSubstr("measure_update: lr must be finite and above 0")));
  }
  EXPECT_THROW(xray::measure_update([](Probe&, const Sequences&) { throw std::range_error(""); }),
               std::range_error);
}

}  // namespace
