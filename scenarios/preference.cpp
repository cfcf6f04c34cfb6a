// DPO, written from its papers.
#include <torch/torch.h>

#include "scenarios/completion_batch.hpp"
#include "scenarios/scenario.hpp"
#include "xray/report/reading.hpp"

namespace xray::scenarios {
namespace {

constexpr double kBeta = 0.1;

/// [pairs]: by how much the policy prefers the chosen completion more than the reference does.
torch::Tensor margins(Probe& model, Probe& reference, std::span<const Sample> rows,
                      bool per_token = false) {
  const CompletionBatch batch(rows);
  torch::Tensor log_ratios =
      ((batch.log_probs(model) - batch.log_probs(reference)) * batch.mask).sum(1);
  if (per_token) log_ratios = log_ratios / batch.mask.sum(1);
  return log_ratios.slice(0, 0, {}, 2) - log_ratios.slice(0, 1, {}, 2);
}

void dpo(Probe& model, const Samples& samples) {
  const std::span rows(samples.rows);
  for (const auto part : {rows.first(6), rows.last(2)}) {
    const torch::Tensor losses =
        -torch::log_sigmoid(kBeta * margins(model, samples.reference, part));
    (losses.sum() / static_cast<double>(rows.size()) * 2).backward();
  }
}

void ipo(Probe& model, const Samples& samples) {
  (margins(model, samples.reference, samples.rows, true) - 1 / (2 * kBeta))
      .square()
      .mean()
      .backward();
}

/// Each micro-batch returns its own mean to a trainer that takes it as already divided.
void dpo_not_divided(Probe& model, const Samples& samples) {
  for (size_t first = 0; first < samples.rows.size(); first += 2) {
    const auto pair = std::span(samples.rows).subspan(first, 2);
    (-torch::log_sigmoid(kBeta * margins(model, samples.reference, pair))).mean().backward();
  }
}

detail::Panel passes(const SampleStep& step, const std::string& loss_type) {
  const auto [report, meant] =
      measure_samples(step, preference_pairs({.loss_type = {loss_type}, .beta = kBeta}));
  return detail::weight_panel(report, meant, detail::Expectation{});
}

const Register registered(
    60, {right("dpo-sigmoid", "DPO over two uneven micro-batches",
               [] { return passes(dpo, "sigmoid"); }),
         right("dpo-ipo", "IPO on per-token margins", [] { return passes(ipo, "ipo"); }),
         wrong("dpo-not-divided", "DPO means added up over 4 micro-batches", [] {
           const auto [report, meant] =
               measure_samples(dpo_not_divided, preference_pairs({.beta = kBeta}));
           return detail::weight_panel(
               report, meant,
               detail::Expectation{"accumulation-factor", detail::times(meant.weights, 4)});
         })});

}  // namespace
}  // namespace xray::scenarios
