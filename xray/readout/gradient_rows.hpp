// The embedding gradient, row by row, with what rounding can have done to it.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "xray/readout/readout.hpp"

namespace xray::detail {

/// All targets that have one input id and one target id.
struct Cell {
  int target;
  int tokens;
  /// Their summed weight, and the most that rounding can have changed it.
  double weight = 0;
  double noise = 0;
};

/// All targets that have one input id.
struct Row {
  std::vector<Cell> cells;
  /// How often the id is an input.
  int tokens = 0;
  /// The sum of the row's weights, read from the sinks' columns, and the sum of their sizes.
  double total = 0;
  double mass = 0;
};

/// The sizes that go into one cell of a gradient, by which its rounding is bounded.
struct Sum {
  /// The softmax terms together, and the targets' own terms together.
  double soft = 0;
  double own = 0;
  int tokens = 0;
  int targets = 0;
};

class GradientRows {
 public:
  GradientRows(const Batch& batch, const ProbeWeights& planted, const TokenLoss& loss,
               const Gradients& tensors);

  /// Row a of the gradient with respect to the planted logits, and to the softmax's arguments.
  std::vector<double> raw_row(int a) const;
  std::vector<double> row(int a) const;
  double entry(int a, int b) const { return tensors.embedding[a * width + b] * planted.shrink; }
  const Prediction& prediction(int a) const { return predictions_[planted.carrier[a]]; }

  /// The size of the softmax terms in cell (a, b).
  double soft(int a, int b) const {
    return rows[a].mass * (prediction(a).softmax[b] + 2 * loss.label_smoothing / vocab);
  }

  /// The most that rounding can change a cell's sum. Each addition loses at most a rounding of the
  /// sum, and never more than the term that it adds.
  double slack(const Sum& sum) const {
    const double step = roundoff_ * (sum.soft + sum.own);
    const double lost = std::min(sum.soft, rough * sum.soft + sum.tokens * underflow);
    return sum.targets * underflow + std::min(std::max(sum.tokens - 1, 0) * step + lost,
                                              sum.soft + std::max(sum.targets - 1, 0) * step);
  }

  /// The relative error of a sum of this many softmax terms.
  double drift(int tokens) const {
    return std::min(1.0, std::max(tokens - 1, 0) * roundoff_ + rough);
  }

  const Batch& batch;
  const ProbeWeights& planted;
  const TokenLoss& loss;
  const Gradients& tensors;
  int vocab;
  /// The coarsest type that the gradient passed through.
  Precision type;
  /// Columns in the embedding gradient.
  size_t width;
  double tolerance;
  /// The relative error of one softmax term: its logarithm, of size up to 16, was rounded.
  double rough;
  /// The absolute error of one term in float16.
  double underflow;

  /// One for each input id, with the weights that are read if the loss is the declared one.
  std::vector<Row> rows;
  /// For each target of the batch, its place in its row's cells.
  std::vector<int> cell_of;
  /// The mean size of a weight.
  double unit = 0;

 private:
  void index_cells();
  void weigh_cells();

  double roundoff_;
  std::vector<Prediction> predictions_;
};

}  // namespace xray::detail
