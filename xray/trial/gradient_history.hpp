// Follows the probe's gradient through a trial, and sums up what the step does to it.
#pragma once

#include <vector>

#include "xray/report/gradient_handling.hpp"
#include "xray/trial/gradient_tracker.hpp"
#include "xray/updates/weight_tracker.hpp"

namespace xray::detail {

/// Each update has one GradientHandling. It lasts until new gradient arrives after the update's
/// step, so that it also holds what comes after that step.
class GradientHistory {
 public:
  /// A sample from outside the backward passes. Returns how the gradient has changed.
  GradientChange::Kind see(const Matrices& sample);
  /// A sample at the end of a backward pass, or after an optimizer has had the gradient.
  GradientChange::Kind accept(const Matrices& sample);

  /// New gradient has arrived.
  void grew();
  /// The complete gradient was multiplied by this factor, as a fused optimizer does by itself.
  void scaled(double factor);
  void stepped(bool embedding, bool head);

  const GradientTracker& embedding() const { return embedding_; }
  GradientHandling& current() { return all_.back(); }
  size_t index() const { return all_.size() - 1; }
  const GradientHandling& at(size_t index) const { return all_.at(index); }

 private:
  GradientTracker embedding_;
  GradientTracker head_;
  std::vector<GradientHandling> all_{1};
  bool embedding_stepped_ = false;
  bool head_stepped_ = false;
};

}  // namespace xray::detail
