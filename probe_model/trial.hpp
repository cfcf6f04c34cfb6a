// One run of a step on a planted probe: what every measurement of weights is built from.
#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "token_xray/measure.hpp"
#include "xray/readout/readout.hpp"

namespace xray::detail {

/// The parts of the options that the core understands. Errors name `operation`.
Layout layout_of(std::string_view operation, const Lengths& lengths, const Options& options);
ProbeSettings probe_settings_of(std::string_view operation, const Options& options);
TokenLoss loss_of(std::string_view operation, const Options& options);

/// A tensor as contiguous float64 on the CPU, and the numbers in such a one. Both take undefined.
torch::Tensor as_doubles(const torch::Tensor& tensor);
std::span<const double> span_of(const torch::Tensor& doubles);

class Trial {
 public:
  /// Of the options, this reads the loss, the types, the device and the tolerance.
  Trial(std::string_view operation, Layout layout, const Options& options,
        std::optional<double> shrink = {});
  ~Trial();

  const Batch& batch() const;
  const ProbeWeights& planted() const;
  Probe& probe();
  /// Takes a reading at each step() and leaves the weights alone.
  torch::optim::Optimizer& optimizer();

  /// Calls the user's code with gradients on, and notes the types that its backward passes use.
  void run(const std::function<void()>& body);

  /// Undefined for a frozen head, and zero for one that the loss has left out.
  torch::Tensor head_gradient() const;
  /// The probe's gradient as it is now, with the forward passes since the last update as the split.
  Reading read_now() const;
  /// The same for other tensors in the shape of the embedding and the head. `head` may be
  /// undefined.
  Reading read(const torch::Tensor& embedding, const torch::Tensor& head) const;
  /// One reading for each call of optimizer().step().
  const std::vector<Reading>& updates() const;

  /// The reading of a step that should have made one update, or at most one without an optimizer.
  Reading result(bool had_optimizer) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace xray::detail
