// Tells what a step did to a parameter's gradient by comparing samples of it. That works however
// the step is written, since it does not depend on the names of the functions that it calls.
#pragma once

#include <span>
#include <vector>

#include "xray/support/precision.hpp"

namespace xray::detail {

struct GradientChange {
  enum class Kind { none, cleared, scaled, other };
  Kind kind = Kind::none;
  /// For a scaled gradient: its new size over its old one.
  double factor = 1;
};

class GradientTracker {
 public:
  /// How the sample differs from the previous one. An empty sample stands for no gradient, and
  /// `stored` is the type that the gradient is kept in.
  GradientChange see(std::span<const double> sample, Precision stored);
  bool has_gradient() const { return !last_.empty(); }

 private:
  /// Empty if the gradient is missing or zero.
  std::vector<double> last_;
};

}  // namespace xray::detail
