// Steps that make their own optimizer.
#include "tests/probe_model/update_steps.hpp"

namespace steps {
namespace {

using namespace torch::optim;
using xray::measure;

/// All parameters but the head, and the head.
std::pair<std::vector<torch::Tensor>, std::vector<torch::Tensor>> in_two(const Probe& model) {
  std::vector<torch::Tensor> rest = model.parameters();
  std::erase_if(rest, [&](const torch::Tensor& each) { return each.is_same(model.head_weight()); });
  return {rest, {model.head_weight()}};
}

auto with_adamw(double factor) {
  return [factor](Probe& model, const Sequences& sequences) {
    const auto [rest, head] = in_two(model);
    AdamW optimizer({OptimizerParamGroup(rest),
                     OptimizerParamGroup(head, std::make_unique<AdamWOptions>(3e-4))},
                    AdamWOptions(1e-3).weight_decay(0.1));
    StepLR schedule(optimizer, 1, 0.5);
    for (const auto& sequence : sequences) backward(model, sequence, targets(sequences) / factor);
    torch::nn::utils::clip_grad_norm_(model.parameters(), 1.0);
    optimizer.step();
    schedule.step();
    optimizer.zero_grad();
  };
}

TEST(OwnOptimizer, AdamWWithGroupsAndAScheduleIsRead) {
  EXPECT_TOKEN_MEAN(measure(with_adamw(1)));
  EXPECT_TOKEN_MEAN(measure(with_adamw(1), kLong, {.dtype = torch::kBFloat16}));
  EXPECT_EQ(cause(measure(with_adamw(0.25), kShort)), "accumulation-factor");
}

TEST(OwnOptimizer, EachOfLibTorchsIsReadEvenAtTheStartOfAWarmUp) {
  for (const double lr : {0.1, 0.0}) {
    EXPECT_TOKEN_MEAN(measure(with_own(SGDOptions(lr).weight_decay(0.1), 8)));
    EXPECT_TOKEN_MEAN(measure(with_own(SGDOptions(lr).momentum(0.9).nesterov(true), 8)));
    EXPECT_TOKEN_MEAN(measure(with_own<Adam>(AdamOptions(lr), 8)));
    EXPECT_TOKEN_MEAN(measure(with_own<RMSprop>(RMSpropOptions(lr), 8)));
    EXPECT_TOKEN_MEAN(measure(with_own<Adagrad>(AdagradOptions(lr), 8)));
  }
  EXPECT_EQ(cause(measure(with_own<AdamW>(AdamWOptions(0.1), 4))), "several-updates");
}

TEST(OwnOptimizer, EveryOneThatStepsIsJudgedAndEveryParameterNeedsOne) {
  const auto two = [](double head_factor, bool steps_rest, bool steps_head) {
    return cause(measure([=](Probe& model, const Sequences& sequences) {
      const auto [rest, head] = in_two(model);
      token_mean(model, sequences);
      if (steps_rest) AdamW(rest).step();
      head[0].grad().mul_(head_factor);
      if (steps_head) SGD(head, 0.1).step();
      model.zero_grad();
    }));
  };
  EXPECT_EQ(two(1, true, true), "pass");
  EXPECT_EQ(two(4, true, true), "head-gradient");
  EXPECT_EQ(two(1, true, false), "not-in-optimizer");
  EXPECT_EQ(two(1, false, true), "not-in-optimizer");
}

TEST(OwnOptimizer, AscentFailsUnlessTheLossIsNegated) {
  const auto ascending = [](double sign) {
    return cause(measure([=](Probe& model, const Sequences& sequences) {
      SGD optimizer(model.parameters(), 0.1);
      optimizer.param_groups()[0].options().set_lr(-0.1);
      for (const auto& sequence : sequences) backward(model, sequence, sign * targets(sequences));
      optimizer.step();
    }));
  };
  EXPECT_EQ(ascending(1), "ascent");
  EXPECT_EQ(ascending(-1), "pass");
}

TEST(OwnOptimizer, AnUpdateByHandIsNotTakenForOne) {
  EXPECT_EQ(cause(measure([](Probe& model, const Sequences& sequences) {
              for (const auto& sequence : sequences) backward(model, sequence, 1);
              for (const torch::Tensor& weight : model.parameters()) {
                if (!weight.grad().defined()) continue;
                weight.data().add_(weight.grad() / targets(sequences), -0.1);
              }
            })),
            "weights-changed");
}

TEST(OwnOptimizer, HalfABatchAfterTheStepIsLeftOverAndDidReachTheModel) {
  const xray::Verdict verdict =
      xray::check_token_mean(measure([](Probe& model, const Sequences& sequences) {
        AdamW optimizer(model.parameters());
        for (size_t i = 0; i < sequences.size(); ++i) {
          if (i == sequences.size() / 2) optimizer.step();
          backward(model, sequences[i], targets(sequences));
        }
      }));
  EXPECT_EQ(verdict.causes.at(0).id, "gradient-never-applied");
  EXPECT_THAT(verdict.message, testing::Not(testing::HasSubstr("never reached")));
}

TEST(DefaultEpoch, HasAShortLastWindowAtEveryUsualSize) {
  for (const size_t size : {2, 3, 4, 5, 8, 16, 32, 64}) {
    const auto loop = [size](bool right) {
      return [=](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
        for (const Sequences& window : windows(sequences, size)) {
          const double count = targets(window) * (right ? 1 : 1.0 * size / window.size());
          for (const auto& sequence : window) backward(model, sequence, count);
          optimizer.step();
          optimizer.zero_grad();
        }
      };
    };
    EXPECT_EPOCH(xray::measure_epoch(loop(true))) << size;
    EXPECT_EQ(xray::check_epoch(xray::measure_epoch(loop(false))).causes.at(0).id, "short-window");
  }
}

}  // namespace
}  // namespace steps
