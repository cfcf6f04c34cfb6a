// From the move of the embedding back to the gradient that the optimizer was given.
//
// A first step moves a weight that starts at zero by -lr · g under SGD, and by
// -lr · g / (|g| + eps) under Adam. The coarse and the fine columns are two points of that curve,
// so they show which optimizer ran and, for Adam, at which rate.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "token_xray/verdict.hpp"
#include "tools/command/checkpoint/trained.hpp"

namespace xray::checkpoint {

inline constexpr double kAdamEps = 1e-8;

enum class Optimizer { sgd, adam };

/// What the user says about the training run.
struct Training {
  std::optional<double> rate;
  std::optional<Optimizer> optimizer;
  double eps = kAdamEps;
  /// A coarser type than the checkpoint shows.
  detail::Precision coarsest = detail::Precision::float32;
};

struct Update {
  std::optional<Cause> no_reading;
  /// [V, V]: row a is the logit gradient, summed over the tokens whose input is id a.
  std::vector<double> summed;
  /// The absolute error that underflow in the saved type leaves in it.
  double underflow = 0;
  detail::Precision stored = detail::Precision::float32;
  detail::Precision coarsest = detail::Precision::float32;
  /// That of the coarsest type, unless saving and undoing the step has lost more.
  double tolerance = 0;
  Optimizer optimizer = Optimizer::sgd;
  bool head_moved = false;
  /// Why `summed` is known only up to a positive factor. Empty if its scale is known.
  std::string scale_unknown;
};

Update undo_update(const Plan& plan, const Trained& trained, const Training& training);

}  // namespace xray::checkpoint
