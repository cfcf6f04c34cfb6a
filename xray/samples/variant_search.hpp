// Tries many variants of an objective on a reading, and keeps those that come near it.
#pragma once

#include <functional>
#include <vector>

#include "xray/verdict/comparison.hpp"

namespace xray::detail {

class VariantSearch {
 public:
  /// Keeps a reference to the reading.
  VariantSearch(const Reading& reading, const Weights& intended);

  /// A variant that has no weights on this batch, and so throws std::invalid_argument, is skipped.
  void offer(const Cause& cause, const std::function<Weights()>& weights);

  /// Whether the intended weights fit as they are.
  bool as_intended() const { return as_intended_; }
  /// Whether they or a variant fit as they are.
  bool explained() const { return explained_; }
  /// The common factor that takes these weights nearest to the measured ones.
  double factor(const Weights& weights) const { return exact_.scale_of(weights); }

  const std::vector<Rival>& rivals() const { return rivals_; }

 private:
  Comparison exact_;
  /// Wide enough for a check that is given a larger tolerance than the reading's.
  Comparison near_;
  bool as_intended_;
  bool explained_;
  std::vector<Rival> rivals_;
};

}  // namespace xray::detail
