#include <ATen/autocast_mode.h>

#include <future>

#include "tests/intended/refusal.hpp"
#include "tests/probe_model/steps.hpp"

namespace steps {
namespace {

using torch::optim::Optimizer;
using xray::measure;

class Measure : public testing::TestWithParam<std::vector<int>> {
 protected:
  std::string cause_of(const xray::Step& step, const xray::Options& options = {}) {
    return cause(measure(step, GetParam(), options));
  }
};
INSTANTIATE_TEST_SUITE_P(Ids, Measure, testing::Values(kShort, kLong));

TEST_P(Measure, RecoversPlantedWeights) {
  torch::manual_seed(0);
  xray::Weights planted;
  const auto step = with_loss([&](const torch::Tensor& logits, const torch::Tensor& labels) {
    const torch::Tensor weights = torch::randn(labels.sizes(), torch::kFloat64);
    const double* first = weights.data_ptr<double>();
    planted.emplace_back(first, first + weights.numel());
    return (weights * torch::cross_entropy_loss(logits, labels, {}, at::Reduction::None)).sum();
  });
  const xray::Weights read = measure(step, GetParam()).normalized();
  ASSERT_EQ(read.size(), planted.size());
  for (size_t i = 0; i < read.size(); ++i) {
    EXPECT_THAT(read[i], testing::Pointwise(testing::DoubleNear(1e-9), planted[i]));
  }
}

TEST_P(Measure, EveryTypePassesARightStepAndFailsAWrongOne) {
  const auto too_large = with_loss(
      [](const auto& logits, const auto& labels) { return 1.1 * summed(logits, labels); });
  const std::vector<std::pair<xray::Options, double>> types{{{}, 1e-9},
                                                            {{.dtype = torch::kFloat32}, 1e-5},
                                                            {{.dtype = torch::kFloat16}, 4e-3},
                                                            {{.dtype = torch::kBFloat16}, 2e-2},
                                                            {{.autocast = torch::kFloat16}, 4e-3},
                                                            {{.autocast = torch::kBFloat16}, 2e-2}};
  for (const auto& [options, tolerance] : types) {
    const xray::Report report = measure(token_mean, GetParam(), options);
    EXPECT_TOKEN_MEAN(report);
    EXPECT_EQ(xray::check_token_mean(report).tolerance, tolerance);
    EXPECT_THAT(measure(too_large, GetParam(), options), testing::Not(xray::IsTokenMean()));
  }
}

TEST(HalfPrecision, ThousandsOfTokensAreReadWithinTheTypesTolerance) {
  for (const auto& [dtype, tolerance] :
       {std::pair{torch::kFloat16, 4e-3}, {torch::kBFloat16, 2e-2}}) {
    const xray::Report report = measure(token_mean, {3000, 4000}, {.dtype = dtype});
    EXPECT_TOKEN_MEAN(report);
    EXPECT_THAT(report.normalized(),
                testing::Each(testing::Each(testing::DoubleNear(1, tolerance))));
  }
}

TEST_P(Measure, TheToleranceFollowsACastInTheStep) {
  for (const auto& [dtype, tolerance] :
       {std::pair{torch::kFloat32, 1e-5}, {torch::kBFloat16, 2e-2}}) {
    const auto step = with_loss(
        [&](const auto& logits, const auto& labels) { return summed(logits.to(dtype), labels); });
    const xray::Verdict verdict = xray::check_token_mean(measure(step, GetParam()));
    EXPECT_TRUE(verdict.passed()) << verdict.message;
    EXPECT_EQ(verdict.tolerance, tolerance);
  }
  const auto logs = with_loss([](const auto& logits, const auto& labels) {
    EXPECT_TRUE(logits.to(torch::kBFloat16).isfinite().all().template item<bool>());
    return summed(logits, labels);
  });
  EXPECT_EQ(xray::check_token_mean(measure(logs, GetParam())).tolerance, 1e-9);
}

TEST_P(Measure, TheLogitsMayBeChangedInPlace) {
  const auto step = [](Probe& model, const Sequences& sequences) {
    for (const auto& ids : sequences) {
      const torch::Tensor logits = model.forward(row(ids)).div_(2)[0].slice(0, 0, -1);
      (summed(logits, row(ids)[0].slice(0, 1)) / targets(sequences)).backward();
    }
  };
  EXPECT_EQ(cause_of(step, {.temperature = 2}), "pass");
}

TEST_P(Measure, AFloat32FactorIsNoFault) {
  EXPECT_EQ(cause_of([](Probe& model, const Sequences& sequences) {
              const float share = 1.0F / targets(sequences);
              for (const auto& ids : sequences)
                (share * model.loss(row(ids), row(ids), {}, 1)).backward();
            }),
            "pass");
}

TEST_P(Measure, DeclaredLossesPassAndUndeclaredOnesFail) {
  const auto tempered =
      with_loss([](const auto& z, const auto& labels) { return summed(z / 0.7, labels); });
  EXPECT_EQ(cause_of(tempered, {.temperature = 0.7}), "pass");
  EXPECT_EQ(cause_of(tempered), "temperature");
  const auto capped = with_loss(
      [](const auto& z, const auto& labels) { return summed(30 * (z / 30).tanh(), labels); });
  EXPECT_EQ(cause_of(capped, {.soft_cap = 30}), "pass");
  EXPECT_NE(cause_of(capped), "pass");
  const auto z_loss = with_loss([](const auto& z, const auto& labels) {
    return summed(z, labels) + 1e-4 * z.logsumexp(-1).square().sum();
  });
  EXPECT_EQ(cause_of(z_loss, {.z_loss = 1e-4}), "pass");
  EXPECT_EQ(cause_of(z_loss), "z-loss");
  const auto entropy = with_loss([](const auto& z, const auto& labels) {
    return summed(z, labels) + 0.01 * (z.softmax(-1) * z.log_softmax(-1)).sum();
  });
  EXPECT_NEAR(measure(entropy, GetParam()).terms().entropy, 0.01, 1e-9);
}

TEST_P(Measure, DeclaredSpecialTokensPassAndUndeclaredOnesFail) {
  const auto wrapped = [](Probe& model, Sequences sequences) {
    for (auto& ids : sequences) {
      ids.insert(ids.begin(), xray::kBosId);
      ids.push_back(xray::kEosId);
    }
    token_mean(model, sequences);
  };
  EXPECT_EQ(cause_of(wrapped, {.adds_bos = true, .adds_eos = true}), "pass");
  EXPECT_EQ(cause_of(wrapped, {.adds_bos = true}), "undeclared-special");
  EXPECT_EQ(cause_of(wrapped), "undeclared-special");
  const auto joined = [](Probe& model, const Sequences& sequences) {
    Sequences pack(1);
    for (const auto& ids : sequences) pack[0].insert(pack[0].end(), ids.begin(), ids.end());
    token_mean(model, pack);
  };
  EXPECT_EQ(cause_of(joined, {.boundary_targets = {0, 1, 2}}), "pass");
  EXPECT_EQ(cause_of(joined), "boundary-targets");
}

TEST_P(Measure, LogitsOfAnotherPositionFail) {
  EXPECT_NE(cause_of(with_loss([](const auto& z, const auto& labels) {
              return summed(z - z.detach() + z.detach().roll(1, 0), labels);
            })),
            "pass");
}

TEST_P(Measure, AHeadThatTheLossLeavesOutFails) {
  EXPECT_EQ(cause_of([](Probe& model, const Sequences& sequences) {
              token_mean(model, sequences);
              model.head_weight().mutable_grad().reset();
            }),
            "head-gradient");
}

TEST_P(Measure, ReadsWhatTheOptimizerIsHanded) {
  const auto scaled_by = [](double factor) {
    return [factor](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
      optimizer.zero_grad();
      token_mean(model, sequences);
      for (const torch::Tensor& parameter : optimizer.param_groups()[0].params()) {
        parameter.grad().mul_(factor);
      }
      torch::nn::utils::clip_grad_norm_(model.parameters(), 1.0);
      optimizer.step();
      optimizer.zero_grad();
    };
  };
  EXPECT_EQ(cause_of(scaled_by(1)), "pass");
  EXPECT_EQ(cause_of(scaled_by(0.25)), "accumulation-factor");
}

TEST(Optimizer, IsReadAfterItsClosure) {
  EXPECT_TOKEN_MEAN(measure([](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    optimizer.step([&] {
      token_mean(model, sequences);
      return torch::Tensor();
    });
  }));
}

TEST(Optimizer, MustStepExactlyOnce) {
  const auto stepping = [](int times) {
    return cause(measure([&](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
      token_mean(model, sequences);
      for (int i = 0; i < times; ++i) {
        optimizer.step();
        optimizer.zero_grad();
      }
    }));
  };
  EXPECT_EQ(stepping(0), "gradient-never-applied");
  EXPECT_EQ(stepping(1), "pass");
  EXPECT_EQ(stepping(2), "several-updates");
}

TEST(Optimizer, GradientAfterTheLastStepFailsEveryMeasurement) {
  const auto again = [](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    token_mean(model, sequences);
    optimizer.step();
    token_mean(model, sequences);
  };
  EXPECT_EQ(cause(measure(again)), "gradient-never-applied");
  EXPECT_EQ(xray::check_update(xray::measure_update(again)).causes.at(0).id,
            "gradient-never-applied");
  EXPECT_EQ(xray::check_epoch(xray::measure_epoch(again)).causes.at(0).id,
            "gradient-never-applied");
}

TEST(Optimizer, AGradientThatIsOnlyReturnedIsNotLeftOver) {
  const auto diagnoses = [](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    token_mean(model, sequences);
    optimizer.step();
    const torch::Tensor ids = row(sequences[0]);
    torch::autograd::grad({model.loss(ids, ids)}, {model.parameters()[0], model.head_weight()});
  };
  EXPECT_TOKEN_MEAN(measure(diagnoses));
  EXPECT_UPDATE(xray::measure_update(diagnoses));
  EXPECT_EPOCH(xray::measure_epoch(diagnoses));
}

TEST(NoReading, SaysWhy) {
  const auto after = [](const std::function<void(Probe&)>& spoil) {
    const xray::Report report = measure([&](Probe& model, const Sequences& sequences) {
      token_mean(model, sequences);
      spoil(model);
    });
    EXPECT_EQ(xray::check_token_mean(report).outcome, xray::Outcome::no_reading);
    return cause(report);
  };
  EXPECT_EQ(after([](Probe& model) { model.zero_grad(); }), "no-gradient");
  EXPECT_EQ(after([](Probe& model) { model.zero_grad(false); }), "zero-gradient");
  EXPECT_EQ(after([](Probe& model) { model.head_weight().grad().div_(0); }), "not-finite");
  EXPECT_EQ(after([](Probe& model) { model.head_weight().data().mul_(2); }), "weights-changed");
  EXPECT_EQ(after([](Probe& model) { model.parameters()[0].requires_grad_(false); }),
            "frozen-embedding");
}

TEST(Split, ListsTheSequencesOfEachForwardPass) {
  for (const auto& lengths : {kShort, kLong}) {
    const auto step = [](Probe& model, const Sequences& sequences) {
      token_mean(model, {sequences[2], sequences[0]});
      const torch::NoGradGuard only_looking;
      model.forward(row(sequences[1]));
    };
    EXPECT_EQ(measure(step, lengths).split(), (xray::Split{{{2}, {0}}}));
  }
}

TEST(BadInput, IsRefusedBeforeTheStepRuns) {
  const auto never = [](Probe&, const Sequences&) { FAIL(); };
  EXPECT_REFUSED("no lengths", measure(never, {}));
  EXPECT_REFUSED("lengths[1] is 0", measure(never, {4, 0}));
  EXPECT_REFUSED("no target", measure(never, {1, 1}));
  EXPECT_REFUSED("4,194,304", measure(never, {4'194'304, 1}));
  EXPECT_REFUSED("dtype", measure(never, kShort, {.dtype = torch::kInt64}));
  EXPECT_REFUSED("autocast", measure(never, kShort, {.autocast = torch::kFloat32}));
  EXPECT_REFUSED("temperature", measure(never, kShort, {.temperature = 0}));
  EXPECT_REFUSED("label_smoothing", measure(never, kShort, {.label_smoothing = 1}));
  EXPECT_REFUSED("tolerance", measure(never, kShort, {.tolerance = -1}));
  EXPECT_REFUSED("no device", measure(never, kShort, {.device = torch::kXLA}));
}

struct UsersOwn {
  int code;
};

TEST(UsersProcess, IsLeftAsItWasAlsoAfterAnException) {
  const torch::NoGradGuard no_grad;
  const torch::Tensor random = at::detail::getDefaultCPUGenerator().get_state();
  const int threads = torch::get_num_threads();
  const xray::Options options{.autocast = torch::kBFloat16};
  EXPECT_TOKEN_MEAN(measure(token_mean, kShort, options));
  const auto throwing = [](Probe& model, const Sequences& sequences) {
    token_mean(model, sequences);
    throw UsersOwn{7};
  };
  EXPECT_THAT([&] { measure(throwing, kShort, options); },
              testing::Throws<UsersOwn>(testing::Field(&UsersOwn::code, 7)));
  EXPECT_TRUE(at::detail::getDefaultCPUGenerator().get_state().equal(random));
  EXPECT_EQ(torch::get_num_threads(), threads);
  EXPECT_FALSE(torch::GradMode::is_enabled());
  EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
  EXPECT_FALSE(at::hasThreadLocalCallbacks());
}

TEST(UsersProcess, MayBeInInferenceMode) {
  const c10::InferenceMode inference;
  EXPECT_TOKEN_MEAN(measure(token_mean));
}

TEST(UsersProcess, MayMeasureTwiceAtOnce) {
  const auto tolerances = [](torch::Dtype dtype) {
    std::set<double> seen;
    for (int i = 0; i < 10; ++i) {
      const auto verdict = xray::check_token_mean(measure(token_mean, kShort, {.dtype = dtype}));
      seen.insert(verdict.passed() ? verdict.tolerance : -1);
    }
    return seen;
  };
  auto coarse = std::async(std::launch::async, tolerances, torch::kBFloat16);
  EXPECT_EQ(tolerances(torch::kFloat64), std::set{1e-9});
  EXPECT_EQ(coarse.get(), std::set{2e-2});
}

TEST(Step, ANamedCallableKeepsItsState) {
  auto counting = [calls = 0](Probe& model, const Sequences& sequences) mutable {
    if (++calls == 2) token_mean(model, sequences);
  };
  xray::Step copied = counting;
  EXPECT_EQ(cause(measure(xray::Step(copied))), "no-gradient");
  EXPECT_EQ(cause(measure(counting)), "pass");
}

}  // namespace
}  // namespace steps
