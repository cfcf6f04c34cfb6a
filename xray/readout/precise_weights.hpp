// In a half type, one entry of the gradient gives a weight to within 0.4% only. A token whose input
// id is its own has a whole row of entries, w · (p - onehot), each with another p. Their roundings
// differ and average out.
#pragma once

#include <optional>
#include <vector>

#include "xray/readout/gradient_rows.hpp"

namespace xray::detail {

struct RowWeight {
  double weight;
  /// A bound on its relative error.
  double error;
};

struct PreciseWeights {
  /// By input id. Not set where an id has several tokens or no weight, or where the mean of its row
  /// is no better than one entry.
  std::vector<std::optional<RowWeight>> rows;
  /// Whether the log-softmax may have been computed in the half type.
  bool half_softmax = false;
  /// The root mean square of the entries' distance from their row's weight, in roundings.
  double scatter = 0;
  /// The largest relative gap, beyond its error, between a row's mean and its target's own entry.
  double misfit = 0;
};

PreciseWeights precise_weights(const GradientRows& gradient);

/// Another label smoothing than the declared one, if that explains most of the entries' scatter.
std::optional<double> apparent_smoothing(const GradientRows& gradient, double scatter);

}  // namespace xray::detail
