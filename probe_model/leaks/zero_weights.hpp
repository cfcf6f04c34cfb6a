// A layer whose output weights or gate start at zero passes no gradient between tokens, so its
// leaks cannot be measured. Training moves those weights at once, and then it leaks.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <string>
#include <vector>

namespace xray::detail {

/// The zeros in a module's trainable weights. Biases are left out, since they switch nothing off.
class ZeroWeights {
 public:
  /// Call it before the step runs.
  explicit ZeroWeights(const torch::nn::Module& module);

  /// Call it after the step has run. Forgets the zeros that training leaves at zero, such as masked
  /// taps of a convolution, and returns the names of the weights that have other zeros.
  std::vector<std::string> keep_those_that_train();

  /// Calls `body` with random values in place of the zeros. Afterwards all of the module's
  /// parameters and their gradients are as they were.
  void while_filled(uint64_t seed, const std::function<void()>& body) const;

 private:
  struct Weight {
    std::string name;
    torch::Tensor values;
    torch::Tensor is_zero;
  };

  std::vector<torch::Tensor> parameters_;
  std::vector<Weight> weights_;
};

}  // namespace xray::detail
