#pragma once

#include <torch/optim/sgd.h>

#include <functional>
#include <utility>
#include <vector>

namespace xray::detail {

/// Whether this thread is taking a reading, and so not running the user's code.
inline bool& instrument_at_work() {
  thread_local bool at_work = false;
  return at_work;
}

/// An optimizer that changes nothing: step() calls `on_step` to look at what it was handed.
class RecordingOptimizer : public torch::optim::SGD {
 public:
  RecordingOptimizer(const std::vector<torch::Tensor>& parameters, std::function<void()> on_step)
      : SGD(parameters, torch::optim::SGDOptions(1e-3)), on_step_(std::move(on_step)) {}

  torch::Tensor step(LossClosure closure = nullptr) override {
    torch::Tensor loss;
    if (closure) {
      const torch::AutoGradMode with_gradients(true);
      loss = closure();
    }
    struct AtWork {
      bool before = std::exchange(instrument_at_work(), true);
      ~AtWork() { instrument_at_work() = before; }
    } at_work;
    on_step_();
    return loss;
  }

 private:
  std::function<void()> on_step_;
};

}  // namespace xray::detail
