// The values in a trained embedding: a right first step of SGD or Adam, with cells changed.
#include <fuzzer/FuzzedDataProvider.h>

#include <bit>
#include <cmath>
#include <cstdlib>

#include "tools/command/checkpoint/judge.hpp"
#include "tools/command/checkpoint/tensors.hpp"

namespace {

using namespace xray::checkpoint;

/// The logit gradient of a token mean, [V, V].
Tensor token_mean_gradient(const Plan& plan) {
  const int vocab = plan.planted.vocab;
  const auto pairs = batch_of(plan).pairs;
  const auto predicted = xray::detail::predictions(plan.planted, {});
  Tensor gradient{{vocab, vocab}, std::vector<double>(vocab * vocab)};
  for (const auto [input, target] : pairs) {
    const std::vector<double>& p = predicted[plan.planted.carrier[input]].p;
    for (int b = 0; b < vocab; ++b) gradient.at(input, b) += (p[b] - (b == target)) / pairs.size();
  }
  return gradient;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const Plan plan = make_plan({4, 2, 1, 3});
  const int vocab = plan.planted.vocab;
  const Columns columns(vocab);
  FuzzedDataProvider input(data, size);
  const bool adam = input.ConsumeBool();
  const bool rate_known = input.ConsumeBool();
  const double rate = std::exp2(input.ConsumeFloatingPointInRange(-40.0F, 10.0F));

  Tensor gradient = token_mean_gradient(plan);
  Trained trained{{{vocab, columns.hidden}, std::vector<double>(vocab * columns.hidden)}};
  trained.head = trained.embedding;
  trained.head->at(0, columns.update_flags) = rate;
  const auto any_of = [&](std::vector<double>& values) -> double& {
    return values[input.ConsumeIntegralInRange<size_t>(0, values.size() - 1)];
  };
  const auto any_value = [&] { return std::bit_cast<double>(input.ConsumeIntegral<uint64_t>()); };
  const bool untouched = input.remaining_bytes() == 0;
  while (input.ConsumeBool()) any_of(gradient.values) = any_value();
  const double factor = input.ConsumeBool() ? any_value() : 1;
  const auto move = [&](double g) { return -rate * (adam ? g / (std::abs(g) + kAdamEps) : g); };
  for (int a = 0; a < vocab; ++a) {
    for (int b = 0; b < vocab; ++b) {
      const double coarse = factor * kCoarseShare * gradient.at(a, b);
      trained.embedding.at(a, b) = move(coarse);
      trained.embedding.at(a, columns.fine + b) = move(std::ldexp(coarse, -plan.fine_shift));
    }
  }
  while (input.ConsumeBool()) any_of(trained.embedding.values) = any_value();

  const Judgement judged =
      judge(plan, trained, {.rate = rate_known ? std::optional(rate) : std::nullopt});
  if (untouched && judged.verdict.outcome == xray::Outcome::fail) std::abort();
  if (!rate_known && judged.verdict.passed()) std::abort();
  if (judged.verdict.passed() ? !std::isfinite(judged.verdict.max_deviation)
                              : judged.verdict.causes.empty()) {
    std::abort();
  }
  xray::detail::export_json({judged.panel});
  return 0;
}
