// Loops that are judged by the change in the weights.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/torch.h>

#include "scenarios/collate.hpp"
#include "scenarios/gradient_release.hpp"
#include "scenarios/weights.hpp"
#include "token_xray/ddp_updates.hpp"
#include "token_xray/measure_updates.hpp"
#include "xray/updates/update_text.hpp"

namespace xray::scenarios {
namespace {

using torch::optim::Optimizer;

constexpr double kRate = 0.1;

void backward(Probe& model, const Sequences& micro, std::optional<double> denominator) {
  const Collated batch = pad(micro);
  model.loss(batch.ids, batch.labels, {}, denominator).backward();
}

std::vector<torch::Tensor> trainable(Probe& model) {
  std::vector<torch::Tensor> parameters = model.parameters();
  std::erase_if(parameters, [](const torch::Tensor& p) { return !p.requires_grad(); });
  return parameters;
}

/// Float32 weights on the host, with the optimizer. `take(buffer, gradient, k)` is what happens to
/// the gradient of micro-batch k.
template <class Take>
auto offloaded(Take take) {
  return [=](Probe& model, const Sequences& sequences) {
    const std::vector<torch::Tensor> device = trainable(model);
    std::vector<torch::Tensor> host;
    for (const torch::Tensor& weight : device) {
      host.push_back(weight.detach().to(torch::kFloat32, false, true));
      host.back().mutable_grad() = torch::zeros_like(host.back());
    }
    for (int k = 0; const Sequences& micro : chunks(sequences, 2)) {
      backward(model, micro, count_targets(sequences));
      for (size_t p = 0; p < host.size(); ++p) take(host[p].mutable_grad(), device[p].grad(), k);
      model.zero_grad();
      ++k;
    }
    torch::optim::SGD(host, kRate).step();
    const torch::NoGradGuard no_grad;
    for (size_t p = 0; p < host.size(); ++p) device[p].copy_(host[p]);
  };
}

void add_each(torch::Tensor& buffer, const torch::Tensor& gradient, int) { buffer += gradient; }

void add_first(torch::Tensor& buffer, const torch::Tensor& gradient, int k) {
  if (k == 0) buffer += gradient;
}

void reset_each_time(torch::Tensor& buffer, const torch::Tensor& gradient, int) {
  buffer.copy_(gradient);
}

auto with_hooks(size_t rows) {
  return [=](Probe& model, const Sequences& sequences) {
    const GradientRelease release(model.parameters(), kRate);
    const auto micro_batches = chunks(sequences, rows);
    for (const Sequences& micro : micro_batches) {
      backward(model, micro, count_targets(micro) * std::ssize(micro_batches));
    }
  };
}

void clip_once(Probe& model, const Sequences& sequences, Optimizer& optimizer) {
  for (const Sequences& micro : chunks(sequences, 4)) {
    backward(model, micro, count_targets(sequences));
  }
  torch::nn::utils::clip_grad_norm_(model.parameters(), 100);
  optimizer.step();
}

/// Clipping multiplies all that has been summed so far by c_k = min(1, limit / norm_k), so
/// micro-batch j ends with w = c_j · c_{j+1} ⋯ c_K / N.
detail::Panel clip_inside_accumulation() {
  Weights expected = intended::token_mean(kTargets);
  const auto step = [&](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    for (size_t done = 0; const Sequences& micro : chunks(sequences, 4)) {
      backward(model, micro, count_targets(sequences));
      const double norm = torch::nn::utils::clip_grad_norm_(model.parameters(), 100);
      done += micro.size();
      for (size_t i = 0; i < done; ++i) {
        for (double& weight : expected[i]) weight *= std::min(1.0, 100 / (norm + 1e-6));
      }
    }
    optimizer.step();
  };
  const Update update = measure_update(step, kLengths, {.clipping = true});
  return update_panel(detail::checked_update(update, {}, {}),
                      detail::Expectation{"clipped-inside-accumulation", expected},
                      Stage::gradient);
}

/// From float32 to bfloat16, away from zero with a probability equal to the fraction that is cut
/// off.
torch::Tensor round_stochastically(const torch::Tensor& exact, const torch::Generator& random) {
  constexpr int kCutOff = 1 << 16;
  const torch::Tensor noise = torch::randint(kCutOff, exact.sizes(), random, torch::kInt32);
  const torch::Tensor bits = (exact.view(torch::kInt32) + noise).bitwise_and(-kCutOff);
  return bits.view(torch::kFloat32).to(torch::kBFloat16);
}

/// A low-precision sum loses terms only where many are added to one number. In the probe each token
/// has gradient entries of its own, so the update repeats one micro-batch this many times.
constexpr int kRepeats = 512;

auto summed_in_bfloat16(bool stochastic) {
  return [=](Probe& model, const Sequences& sequences) {
    const Collated batch = pad(sequences);
    const torch::Tensor loss = model.loss(batch.ids, batch.labels) / kRepeats;
    const std::vector<torch::Tensor> weights = trainable(model);
    torch::Generator random = at::detail::createCPUGenerator(0);
    torch::Tensor sum = torch::zeros({}, torch::kBFloat16);
    for (int k = 0; k < kRepeats; ++k) {
      const torch::Tensor term = torch::stack(torch::autograd::grad({loss}, weights, {}, true));
      const torch::Tensor exact = sum + term.to(torch::kFloat32);
      sum = stochastic ? round_stochastically(exact, random) : exact.to(torch::kBFloat16);
    }
    const torch::NoGradGuard no_grad;
    for (int p = 0; p < std::ssize(weights); ++p) weights[p].sub_(sum[p], kRate);
  };
}

/// The division by the global count comes after DDP has averaged the ranks' sums.
auto divided_after_backward(bool undo_average) {
  return [=](Probe& model, const Sequences& all, Rank& rank, Optimizer& optimizer) {
    Ddp ddp(model, rank);
    const Sequences own = rank.microbatches(all)[0];
    const Collated batch = pad(own);
    ddp.loss(batch.ids, batch.labels, {}, 1).backward();
    const double factor = (undo_average ? rank.world() : 1) / rank.sum(count_targets(own));
    for (const torch::Tensor& weight : trainable(model)) weight.grad().mul_(factor);
    optimizer.step();
  };
}

std::function<detail::Panel()> judged(const std::function<Update()>& measure,
                                      const detail::Expectation& expected = {},
                                      Stage enters = Stage::none) {
  return [=] { return update_panel(detail::checked_update(measure(), {}, {}), expected, enters); };
}

std::function<Update()> of(const Step& step, const LoopOptions& updating = {.lr = kRate}) {
  return [=] { return measure_update(step, kLengths, updating); };
}

std::function<Update()> on_two_ranks(bool undo_average) {
  return [=] { return measure_ddp_update(divided_after_backward(undo_average), kLengths); };
}

/// N = 4. The tolerance is four standard deviations of stochastic rounding, √(2^-7 · 2/3) each.
std::function<Update()> in_bfloat16(bool stochastic) {
  return [=] {
    return measure_update(summed_in_bfloat16(stochastic), {2, 4}, {.lr = kRate},
                          {.tolerance = 0.3});
  };
}

/// w = 1 / N on one of the four micro-batches, and 0 elsewhere.
Weights only_microbatch(int k) {
  return intended::first_microbatch_only(kTargets, {{{2 * k, 2 * k + 1}}});
}

const Register registered(
    50,
    {right("offload", "A float32 copy on the host takes every micro-batch",
           judged(of(offloaded(add_each)))),
     wrong("offload-first-only", "Only the first micro-batch is copied to the host",
           judged(of(offloaded(add_first)), {"first-microbatch-only", only_microbatch(0)},
                  Stage::update)),
     wrong("offload-last-only", "Every backward pass resets the host's buffer",
           judged(of(offloaded(reset_each_time)), {"last-microbatch-only", only_microbatch(3)},
                  Stage::update)),
     right("optimizer-hooks", "Per-layer optimizer hooks, without accumulation",
           judged(of(with_hooks(8)))),
     wrong("optimizer-hooks-accumulating", "Per-layer optimizer hooks under accumulation",
           judged(of(with_hooks(2)),
                  {"optimizer-in-backward",
                   intended::mean_of_microbatch_means(kTargets, intended::microbatches(8, 2))},
                  Stage::update)),
     right("clip-once", "The gradient is clipped once per update",
           judged(of(clip_once, {.clipping = true}))),
     wrong("clip-inside-accumulation", "The gradient is clipped after each micro-batch",
           clip_inside_accumulation),
     right("bfloat16-sum-stochastic", "512 micro-batches in bfloat16, rounded stochastically",
           judged(in_bfloat16(true))),
     // A term of less than half a unit in the last place is lost, so the sum stops at 256 terms.
     wrong("bfloat16-sum-nearest", "512 micro-batches in bfloat16, rounded to nearest",
           judged(in_bfloat16(false),
                  {"low-precision-accumulator",
                   intended::fixed_denominator({1, 3}, 4.0 * kRepeats / 256)},
                  Stage::update)),
     right("ddp-divided-after-backward", "The summed gradient is scaled by ranks / N",
           judged(on_two_ranks(true))),
     wrong("ddp-average-not-undone", "The summed gradient is divided by N after the average",
           judged(on_two_ranks(false),
                  {"world-factor", intended::fixed_denominator(kTargets, 2 * 48)},
                  Stage::gradient))});

}  // namespace
}  // namespace xray::scenarios
