// Loops of many updates.
#include <gtest/gtest-spi.h>

#include <random>

#include "tests/probe_model/update_steps.hpp"

namespace {

using namespace steps;
using testing::ElementsAre;
using testing::HasSubstr;
using torch::optim::SGDOptions;

const std::vector<int> kLengths{5, 9, 3, 12, 7, 4, 10};

std::string measured(const xray::Step& loop, const xray::LoopOptions& updating = {}) {
  return told(xray::check_epoch(xray::measure_epoch(loop, kLengths, updating)));
}

void loop(xray::Probe& model, const xray::Sequences& sequences, torch::optim::Optimizer& sgd) {
  for (const xray::Sequences& window : windows(sequences, 3)) {
    token_mean(model, window);
    sgd.step();
    sgd.zero_grad();
  }
}

TEST(Trainer, TrainsEverySequenceOnce) {
  const xray::Epoch epoch = xray::measure_epoch(loop, {5, 9, 3, 12, 7, 4, 10});
  EXPECT_EPOCH(epoch);
  EXPECT_THAT(epoch.updates().back().sequences(), ElementsAre(6));
}

TEST(Epoch, FollowsAScheduleAndIgnoresEvaluations) {
  const auto scheduled = in_pairs([](Probe& model, const Sequences& pair, Optimizer& optimizer) {
    auto& options = optimizer.param_groups()[0].options();
    options.set_lr(options.get_lr() / 3);
    update(model, pair, optimizer);
    model.forward(row(pair[0]));
    const torch::NoGradGuard no_grad;
    model.forward(row(pair[0]));
  });
  const xray::Epoch epoch = xray::measure_epoch(scheduled, {5, 9, 1, 12, 7});
  EXPECT_THAT(epoch, xray::IsRightEpoch());
  EXPECT_THAT(epoch.times_trained(), ElementsAre(1, 1, 0, 1, 1));
}

TEST(Epoch, ACopyOfTheWeightsKeepsEarlierUpdates) {
  for (const double decay : {0.0, 0.1}) {
    const auto offloaded = [=](Probe& model, const Sequences& sequences) {
      const std::vector<torch::Tensor> device = model.parameters();
      std::vector<torch::Tensor> host;
      host.reserve(device.size());
      for (const torch::Tensor& weight : device)
        host.push_back(weight.detach().to(torch::kFloat32));
      torch::optim::SGD optimizer(host, SGDOptions(0.1).weight_decay(decay));
      for (const Sequences& pair : windows(sequences, 2)) {
        model.zero_grad();
        token_mean(model, pair);
        for (size_t p = 0; p < host.size(); ++p) {
          if (device[p].requires_grad()) host[p].mutable_grad() = device[p].grad().to(host[p]);
        }
        optimizer.step();
        for (size_t p = 0; p < host.size(); ++p) device[p].data().copy_(host[p]);
      }
    };
    EXPECT_EPOCH(xray::measure_epoch(offloaded, kLengths, {.lr = 0.1})) << decay;
    EXPECT_EPOCH(xray::measure_epoch(offloaded, {90, 50, 60, 70, 8}, {.lr = 0.1})) << decay;
  }
}

TEST(Epoch, CountsSeveralPassesOverTheData) {
  const auto twice = [](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    for (int pass = 0; pass < 2; ++pass) loop(model, sequences, optimizer);
  };
  const xray::Epoch epoch = xray::measure_epoch(twice, kLengths);
  EXPECT_EPOCH(epoch, 2);
  EXPECT_EQ(told(xray::check_epoch(epoch)), "repeated-sequences at gradient");
  EXPECT_EQ(told(xray::check_trained_once(epoch, 3)), "dropped-sequences at gradient");
  EXPECT_THAT([&] { xray::check_epoch(epoch, 0); }, testing::ThrowsMessage<std::invalid_argument>(
                                                        HasSubstr("epochs must be at least 1")));
}

TEST(Epoch, TrainedOnceHoldsUnderAnyObjective) {
  const auto summed = in_pairs([](Probe& model, const Sequences& pair, Optimizer& optimizer) {
    for (const auto& sequence : pair) backward(model, sequence, 1);
    optimizer.step();
    optimizer.zero_grad();
  });
  const xray::Epoch epoch = xray::measure_epoch(summed, kLengths);
  EXPECT_TRAINED_ONCE(epoch);
  EXPECT_THAT(epoch, xray::IsTrainedOnce());
  EXPECT_EQ(told(xray::check_epoch(epoch)), "token-sum at gradient");
}

TEST(Epoch, NamesWhatHappensToTheLastWindow) {
  const auto dropped = in_pairs([](Probe& model, const Sequences& pair, Optimizer& optimizer) {
    if (pair.size() == 2) update(model, pair, optimizer);
  });
  EXPECT_EQ(measured(dropped), "dropped-sequences at gradient");
  EXPECT_NONFATAL_FAILURE(EXPECT_TRAINED_ONCE(xray::measure_epoch(dropped, kLengths)),
                          "sequence 6 was never trained");
  const auto leftover = in_pairs([](Probe& model, const Sequences& pair, Optimizer& optimizer) {
    pair.size() == 2 ? update(model, pair, optimizer) : token_mean(model, pair);
  });
  EXPECT_EQ(measured(leftover), "leftover-microbatches at update");
}

TEST(Epoch, ALeftoverThatTheNextEpochClearsFails) {
  const auto two_epochs = [](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    for (int pass = 0; pass < 2; ++pass) {
      optimizer.zero_grad();
      for (const Sequences& pair : windows(sequences, 2)) {
        pair.size() == 2 ? update(model, pair, optimizer) : token_mean(model, pair);
      }
    }
  };
  const xray::Epoch epoch = xray::measure_epoch(two_epochs, kLengths);
  EXPECT_THAT(epoch.times_trained(), ElementsAre(2, 2, 2, 2, 2, 2, 0));
  EXPECT_EQ(told(xray::check_epoch(epoch, 2)), "leftover-microbatches at update");
}

TEST(Epoch, AGradientThatIsNeverClearedFails) {
  const auto stale = in_pairs([](Probe& model, const Sequences& pair, Optimizer& optimizer) {
    token_mean(model, pair);
    optimizer.step();
  });
  EXPECT_EQ(measured(stale), "stale-gradient at gradient");
}

TEST(Epoch, ASkippedStepThatIsRepeatedPasses) {
  const auto retried = in_pairs([](Probe& model, const Sequences& pair, Optimizer& optimizer) {
    backward(model, pair[0], 1);
    optimizer.zero_grad();
    update(model, pair, optimizer);
  });
  EXPECT_EQ(measured(retried), "pass");
}

TEST(Epoch, MomentumIsNoReadingAndNoFault) {
  for (const size_t size : {1, 2, 4}) {
    EXPECT_EQ(measured(with_own(SGDOptions(0.1).momentum(0.9), size), {.lr = 0.1}),
              "no reading: momentum");
  }
}

TEST(Epoch, RandomSamplersAreCountedExactly) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 24; ++trial) {
    std::vector<int> lengths(4 + random() % 8);
    for (int& length : lengths) length = 2 + random() % (trial % 3 == 0 ? 90 : 12);
    std::vector<int> times(lengths.size(), 1);
    if (trial % 2 == 1) times[random() % times.size()] = 2 * (random() % 2);
    const size_t size = 1 + random() % 4;
    const auto sampled = [&](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
      for (const int pass : {0, 1}) {
        Sequences drawn;
        for (size_t i = 0; i < times.size(); ++i) {
          if (times[i] > pass) drawn.push_back(sequences[i]);
        }
        std::ranges::shuffle(drawn, random);
        for (const Sequences& window : windows(drawn, size)) update(model, window, optimizer);
      }
    };
    const torch::Dtype dtype =
        std::array{torch::kFloat64, torch::kFloat32, torch::kBFloat16}[trial / 8];
    const xray::Epoch epoch = xray::measure_epoch(sampled, lengths, {}, {.dtype = dtype});
    const xray::UpdateVerdict verdict = xray::check_epoch(epoch);
    EXPECT_EQ(epoch.times_trained(), times) << trial;
    EXPECT_EQ(verdict.outcome, trial % 2 == 0 ? xray::Outcome::pass : xray::Outcome::fail)
        << trial << verdict.message;
  }
}

}  // namespace
