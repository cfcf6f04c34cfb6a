// Measured weights against a table of expected ones.
#pragma once

#include <functional>
#include <vector>

#include "xray/report/reading.hpp"

namespace xray::detail {

struct Fit {
  bool fits = true;
  /// The largest |measured - expected| · N.
  double gap = 0;
};

class Comparison {
 public:
  Comparison(const Reading& reading, double tolerance);

  /// Takes each target that does not fit.
  using OnMiss = std::function<void(size_t sequence, int target)>;
  /// Against scale · expected. Another shape, or NaN on either side, does not fit.
  Fit against(const Weights& expected, double scale = 1, const OnMiss& on_miss = {}) const;
  /// Whether the weights, and their common factor, are the expected ones.
  bool matches(const Weights& expected) const;
  /// The least-squares factor from the expected to the measured weights.
  double scale_of(const Weights& expected) const;

  const Reading& reading;
  const double tolerance;
  /// N, and the mean size of the measured weights.
  const double total;
  const double unit;

 private:
  /// Flat, with the targets that share a pair of ids at their mean, as they are measured.
  /// Empty unless the table has one weight for each target.
  std::vector<double> as_read(const Weights& expected) const;
};

double mean_size(const Weights& weights);

/// Whether each row is one positive number, as under the supervised objectives.
bool positive_by_row(const Weights& weights);

/// The least size that a tolerance is relative to. Weights that are differences of larger terms, as
/// in RL, are no more exact than the mean weight; plain normalisers are exact to their own size.
double size_floor(const Weights& weights);

}  // namespace xray::detail
