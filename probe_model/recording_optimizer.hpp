#pragma once

#include <torch/optim/sgd.h>

#include <functional>
#include <optional>
#include <utility>
#include <vector>

#include "probe_model/instrument_at_work.hpp"

namespace xray::detail {

/// An SGD whose step() calls `on_step` once it has its gradient. Without a rate it changes nothing.
class RecordingOptimizer : public torch::optim::SGD {
 public:
  RecordingOptimizer(const std::vector<torch::Tensor>& parameters, std::function<void()> on_step,
                     std::optional<double> rate = {})
      : SGD(parameters, torch::optim::SGDOptions(rate.value_or(1e-3))),
        on_step_(std::move(on_step)),
        applies_(rate.has_value()) {}

  torch::Tensor step(LossClosure closure = nullptr) override {
    torch::Tensor loss;
    if (closure) {
      const torch::AutoGradMode with_gradients(true);
      loss = closure();
    }
    const InstrumentAtWork at_work;
    on_step_();
    if (applies_) SGD::step();
    return loss;
  }

 private:
  std::function<void()> on_step_;
  bool applies_;
};

}  // namespace xray::detail
