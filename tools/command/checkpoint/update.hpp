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
  /// The relative error that saving and undoing the step adds to each entry.
  double added_error = 0;
  /// What the step multiplied a half-precision gradient by, before that was rounded again.
  double undone_factor = 1;
  Optimizer optimizer = Optimizer::sgd;
  /// Whether Adam may have done its own arithmetic in a half type.
  bool half_adam = false;
  bool head_moved = false;
  /// Set if `summed` is known only up to a positive factor.
  std::optional<Cause> scale_unknown;
  /// Set if right weights would not show that the run was right.
  std::optional<Cause> doubt;
};

Update undo_update(const Plan& plan, const Trained& trained, const Training& training);

}  // namespace xray::checkpoint
