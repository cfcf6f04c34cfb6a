// Whole epochs: eight micro-batches of one sequence, in windows of three, so the last is short.
#include <torch/torch.h>

#include "scenarios/collate.hpp"
#include "scenarios/weights.hpp"
#include "token_xray/measure_updates.hpp"
#include "xray/updates/update_text.hpp"

namespace xray::scenarios {
namespace {

using torch::optim::Optimizer;

constexpr size_t kWindow = 3;

void accumulate(Probe& model, const Sequences& window, double denominator) {
  for (const Sequences& micro : chunks(window, 1)) {
    const Collated batch = pad(micro);
    model.loss(batch.ids, batch.labels, {}, denominator).backward();
  }
}

void right_epoch(Probe& model, const Sequences& sequences, Optimizer& optimizer) {
  for (const Sequences& window : chunks(sequences, kWindow)) {
    accumulate(model, window, count_targets(window));
    optimizer.step();
    optimizer.zero_grad();
  }
}

void short_window(Probe& model, const Sequences& sequences, Optimizer& optimizer) {
  for (const Sequences& window : chunks(sequences, kWindow)) {
    const double per_microbatch = count_targets(window) / std::ssize(window);
    accumulate(model, window, per_microbatch * kWindow);
    optimizer.step();
    optimizer.zero_grad();
  }
}

void leftover(Probe& model, const Sequences& sequences, Optimizer& optimizer) {
  for (const Sequences& window : chunks(sequences, kWindow)) {
    accumulate(model, window, count_targets(window));
    if (window.size() < kWindow) continue;
    optimizer.step();
    optimizer.zero_grad();
  }
}

/// A token mean in each update, but times `factor` in the last, which has sequences 6 and 7.
Weights last_window_times(double factor) {
  Weights weights = intended::token_mean(kTargets);
  for (const int i : {6, 7}) {
    for (double& weight : weights[i]) weight *= factor;
  }
  return weights;
}

std::function<detail::Panel()> judged(const Step& loop, const detail::Expectation& expected,
                                      Stage enters = Stage::none) {
  return [=] {
    return update_panel(detail::checked_epoch(measure_epoch(loop, kLengths), 1, {}), expected,
                        enters);
  };
}

const Register registered(
    51, {right("epoch", "An epoch whose last window is short",
               judged(right_epoch, {"", last_window_times(1)})),
         wrong("epoch-short-window", "The short last window is divided like a full one",
               judged(short_window, {"short-window", last_window_times(2.0 / kWindow)},
                      Stage::gradient)),
         wrong("epoch-leftover", "No update follows the leftover micro-batches",
               judged(leftover, {"leftover-microbatches", last_window_times(0)}, Stage::update))});

}  // namespace
}  // namespace xray::scenarios
