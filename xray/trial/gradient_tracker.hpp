// Tells what a step did to a parameter's gradient by comparing samples of it. That works however
// the step is written, since it does not depend on the names of the functions that it calls.
#pragma once

#include <span>
#include <vector>

namespace xray::detail {

struct GradientChange {
  enum class Kind { none, cleared, scaled, clipped_by_value, other };
  Kind kind = Kind::none;
  /// For a scaled or clipped gradient: its new size over its old one.
  double factor = 1;
};

class GradientTracker {
 public:
  /// How the sample differs from the previous one. An empty sample stands for no gradient.
  GradientChange see(std::span<const double> sample);
  bool has_gradient() const { return !last_.empty(); }
  /// Of the last sample: its dot product with other values, and the size of its largest entry.
  double dot_with(std::span<const double> values) const;
  double largest() const;

 private:
  /// Empty if the gradient is missing or zero.
  std::vector<double> last_;
};

}  // namespace xray::detail
