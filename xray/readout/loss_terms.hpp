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
  std::vector<UnintendedPair> unintended_pairs;
  /// The gauge's rows, with the weights that go with the measured terms.
  std::vector<Row> rows;
};

Explanation explain(const GradientRows& gradient_rows);

/// The temperature that the sinks of the heaviest row suggest, if they suggest one.
std::optional<double> apparent_temperature(const GradientRows& gradient_rows);

}  // namespace xray::detail
