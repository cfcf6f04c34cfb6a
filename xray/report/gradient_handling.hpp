#pragma once

#include <vector>

namespace xray::detail {

/// What a step did to the gradient of one update, besides its backward passes. Comparing this
/// between two runs at different gradient sizes tells clipping from a constant factor.
struct GradientHandling {
  /// Whether the step read, changed or hooked the gradient. If not, it cannot have clipped it.
  bool touched = false;
  /// Whether it did something that the factors below do not describe, in a hook for example.
  bool opaque = false;
  /// Whether the gradient was followed all the way to an optimizer, or to the end of the step.
  bool followed = true;

  /// The product of the factors that the gradient got before it was complete.
  double before_complete = 1;
  /// The factors that it got from then until the optimizer step, in order.
  std::vector<double> factors;
  /// Whether it was clipped by value in that time.
  bool clipped_by_value = false;
  /// The product of the head's factors over that of the embedding's.
  double head_over_embedding = 1;
  /// The product of the factors that it got after the optimizer step.
  double after_step = 1;
  /// Whether the step clips only at times when there is no gradient.
  bool clipped_nothing = false;
  /// The norm of the gradients of all parameters but the embedding and the head.
  double other_norm = 0;

  /// In float16, a second run multiplies the gradient by this in a hook. Otherwise 0.
  double float16_gain = 0;
  /// Whether clipping acted in the first run, and has been divided out of the weights.
  bool clipping_undone = false;
};

}  // namespace xray::detail
