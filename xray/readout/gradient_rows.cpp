#include "xray/readout/gradient_rows.hpp"

#include <numeric>

namespace xray::detail {

GradientRows::GradientRows(const Batch& batch, const ProbeWeights& planted, const TokenLoss& loss,
                           const Gradients& tensors)
    : batch(batch),
      planted(planted),
      loss(loss),
      tensors(tensors),
      vocab(planted.vocab),
      type(std::max(tensors.stored, tensors.coarsest)),
      width(tensors.embedding.size() / vocab),
      rows(vocab),
      cell_of(batch.pairs.size()),
      roundoff_(facts(tensors.stored).roundoff),
      predictions_(predictions(planted, loss)) {
  tolerance = tolerance_of(tensors);
  rough = 8 * facts(type).roundoff;
  underflow = type == Precision::float16 ? 0x1p-25 * std::max(1.0, loss.temperature) : 0;
  if (tensors.stored == Precision::float16) underflow *= std::max(1.0, planted.shrink);
  index_cells();
  weigh_cells();
}

std::vector<double> GradientRows::raw_row(int a) const {
  const auto read = tensors.embedding.subspan(a * width, vocab);
  std::vector<double> values(read.begin(), read.end());
  for (double& value : values) value *= planted.shrink;
  return values;
}

std::vector<double> GradientRows::row(int a) const {
  std::vector<double> values = raw_row(a);
  const auto& slope = prediction(a).slope;
  for (size_t b = 0; b < values.size(); ++b) values[b] /= slope[b];
  return values;
}

void GradientRows::index_cells() {
  for (size_t i = 0; i < batch.targets.size(); ++i) {
    const auto ids = batch.ids(i);
    for (const int32_t id : ids.first(ids.size() - 1)) ++rows[id].tokens;
  }
  for (const int i : batch.layout.boundary_targets) ++rows[batch.ids(i).back()].tokens;

  std::vector<std::vector<int>> by_input(vocab);
  for (size_t t = 0; t < batch.pairs.size(); ++t) by_input[batch.pairs[t].input].push_back(t);
  std::vector<int> place(vocab, -1);
  for (int a = 0; a < vocab; ++a) {
    auto& cells = rows[a].cells;
    cells.reserve(by_input[a].size());
    for (const int t : by_input[a]) {
      const int b = batch.pairs[t].target;
      if (place[b] < 0) {
        place[b] = cells.size();
        cells.push_back({b, 0});
      }
      ++cells[place[b]].tokens;
      cell_of[t] = place[b];
    }
    for (const Cell& cell : cells) place[cell.target] = -1;
  }
}

void GradientRows::weigh_cells() {
  const double kept = 1 - loss.label_smoothing;
  for (int a = 0; a < vocab; ++a) {
    Row& entry = rows[a];
    const std::vector<double> values = row(a);
    const auto& softmax = prediction(a).softmax;
    const auto sinks = [&](const std::vector<double>& of) {
      return std::reduce(&of[batch.first_sink()], &of[batch.first_sink() + kSinks]);
    };
    entry.total = sinks(values) / sinks(softmax);
    for (Cell& cell : entry.cells) {
      cell.weight = (entry.total * softmax[cell.target] - values[cell.target]) / kept;
      entry.mass += std::abs(cell.weight);
    }
    entry.mass = std::max(entry.mass, std::abs(entry.total));
    unit += entry.mass / batch.pairs.size();
  }
  for (int a = 0; a < vocab; ++a) {
    Row& entry = rows[a];
    // Weights of opposite sign in one cell hide each other's size.
    for (const Cell& cell : entry.cells) {
      if (cell.tokens > 1) entry.mass += std::max(0.0, cell.tokens * unit - std::abs(cell.weight));
    }
    for (Cell& cell : entry.cells) {
      const double own = std::max(std::abs(cell.weight), cell.tokens > 1 ? cell.tokens * unit : 0);
      const Sum sum{soft(a, cell.target), own, entry.tokens, cell.tokens};
      cell.noise = (slack(sum) + drift(entry.tokens) * sum.soft) / kept;
    }
  }
}

}  // namespace xray::detail
