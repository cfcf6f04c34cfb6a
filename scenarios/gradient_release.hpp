#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/optim/sgd.h>

#include <memory>
#include <vector>

namespace xray::scenarios {

/// While it lives, each trainable parameter has an SGD of its own that steps as soon as backward
/// has produced that parameter's gradient, and then frees it.
class GradientRelease {
 public:
  GradientRelease(const std::vector<torch::Tensor>& parameters, double lr) {
    for (const torch::Tensor& parameter : parameters) {
      if (!parameter.requires_grad()) continue;
      torch::autograd::impl::set_post_acc_grad_hooks(parameter,
                                                     std::make_unique<Hook>(parameter, lr));
      hooked_.push_back(parameter);
    }
  }
  GradientRelease(const GradientRelease&) = delete;
  GradientRelease& operator=(const GradientRelease&) = delete;

  /// A hook holds its parameter, which would otherwise never be freed.
  ~GradientRelease() {
    for (const torch::Tensor& parameter : hooked_) {
      torch::autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
    }
  }

 private:
  struct Hook : torch::autograd::PostAccumulateGradHook {
    Hook(const torch::Tensor& parameter, double lr) : optimizer({parameter}, lr) {}
    void operator()(const torch::Tensor&) override {
      optimizer.step();
      optimizer.zero_grad();
    }
    torch::optim::SGD optimizer;
  };

  std::vector<torch::Tensor> hooked_;
};

}  // namespace xray::scenarios
