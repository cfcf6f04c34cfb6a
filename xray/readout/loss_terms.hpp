// Splits a gradient that is not the declared loss into weights, other terms and unintended targets.
#pragma once

#include <optional>
#include <vector>

#include "xray/readout/gradient_rows.hpp"

namespace xray::detail {

/// A weight on a pair of ids that is no intended target.
struct UnintendedPair {
  Pair pair;
  double weight;
};

struct Explanation {
  /// Whether the never-target columns are explained. If not, the terms are not measured.
  bool fits = false;
  Terms terms;
  std::vector<UnintendedPair> unintended;
  /// The gradient's rows, with the weights read again under the measured terms.
  std::vector<Row> rows;
};

Explanation explain(const GradientRows& gradient);

/// The temperature that the sinks of the row with the largest weight imply, if it is plausible.
std::optional<double> apparent_temperature(const GradientRows& gradient);

}  // namespace xray::detail
