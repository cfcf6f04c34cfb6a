// In each row, gradient = total · softmax - smoothing / V + entropy · p · (log p + H) -
// targets. The columns that are never targets give the three coefficients, and the targets are what
// is left.
#include "xray/readout/loss_terms.hpp"

#include <array>
#include <numeric>
#include <utility>

namespace xray::detail {
namespace {

enum Term { kSoftmax, kSmoothing, kEntropy, kTerms };
using Coefficients = std::array<double, kTerms>;
using Column = std::array<double, kNeverTargets>;

Coefficients directions(const Prediction& prediction, int b) {
  const double p = prediction.p[b];
  return {prediction.softmax[b], -1.0 / prediction.p.size(),
          p > 0 ? p * (std::log(p) + prediction.entropy) : 0};
}

template <class Array>
double dot(const Array& x, const Array& y) {
  return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
}

/// Least squares by Gram-Schmidt, which keeps the precision that normal equations would halve.
Coefficients solve(std::array<Column, kTerms> columns, Column values,
                   const std::vector<Term>& terms) {
  std::array<Coefficients, kTerms> overlap{};
  Coefficients solution{};
  const auto remove = [](Column& from, const Column& direction) {
    const double share = dot(from, direction) / dot(direction, direction);
    for (size_t k = 0; k < from.size(); ++k) from[k] -= share * direction[k];
    return share;
  };
  for (const Term i : terms) {
    solution[i] = remove(values, columns[i]);
    for (const Term j : terms) {
      if (j > i) overlap[i][j] = remove(columns[j], columns[i]);
    }
  }
  for (int i = kTerms - 1; i >= 0; --i) solution[i] -= dot(overlap[i], solution);
  return solution;
}

/// The coefficients of every row, if these terms explain all never-target columns.
std::optional<std::vector<Coefficients>> fit(const GradientRows& gradient,
                                             const std::vector<Term>& terms) {
  std::vector<Coefficients> fitted;
  for (int a = 0; a < gradient.vocab; ++a) {
    const Prediction& prediction = gradient.prediction(a);
    std::array<Column, kTerms> columns{};
    Column values{};
    for (int k = 0; k < kNeverTargets; ++k) {
      const int b = gradient.batch.first_sink() + k;
      const double size = prediction.p[b] + gradient.loss.label_smoothing / gradient.vocab;
      const Coefficients direction = directions(prediction, b);
      for (int i = 0; i < kTerms; ++i) columns[i][k] = direction[i] / size;
      values[k] = gradient.entry(a, b) / prediction.slope[b] / size;
    }
    const Coefficients& solution = fitted.emplace_back(solve(columns, values, terms));
    const double relative = gradient.tolerance + gradient.drift(gradient.rows[a].tokens);
    for (int k = 0; k < kNeverTargets; ++k) {
      double size = std::max(gradient.rows[a].mass, gradient.unit);
      for (int i = 0; i < kTerms; ++i) {
        values[k] -= solution[i] * columns[i][k];
        size = std::max(size, std::abs(solution[i] * columns[i][k]));
      }
      const double lost = gradient.rows[a].tokens * gradient.underflow /
                          prediction.p[gradient.batch.first_sink() + k];
      if (!(std::abs(values[k]) <= relative * size + lost)) return std::nullopt;
    }
  }
  return fitted;
}

/// The least-squares slope of y on x, through the origin.
struct Slope {
  void add(double x, double y) {
    xy += x * y;
    xx += x * x;
  }
  double value() const { return xx > 0 ? xy / xx : 0; }
  double xy = 0;
  double xx = 0;
};

}  // namespace

Explanation explain(const GradientRows& gradient) {
  const int vocab = gradient.vocab;
  const int first_sink = gradient.batch.first_sink();
  auto fitted = fit(gradient, {kSoftmax});
  if (!fitted) fitted = fit(gradient, {kSoftmax, kSmoothing});
  if (!fitted) fitted = fit(gradient, {kSoftmax, kEntropy});
  if (!fitted) fitted = fit(gradient, {kSoftmax, kSmoothing, kEntropy});
  Explanation found{.fits = fitted.has_value(), .rows = gradient.rows};

  Slope smoothing, z_loss, entropy;
  std::vector<double> row_sums, z_directions;
  std::vector<Cell*> cell_at(vocab);
  int most_tokens = 0;
  for (int a = 0; a < vocab; ++a) {
    Row& row = found.rows[a];
    const Prediction& prediction = gradient.prediction(a);
    const Coefficients terms = fitted ? (*fitted)[a] : Coefficients{row.total, 0, 0};
    const std::vector<double> values = gradient.row(a);
    for (Cell& cell : row.cells) cell_at[cell.target] = &cell;
    const double spread = terms[kSoftmax] * gradient.loss.label_smoothing + terms[kSmoothing];
    double weight = spread;
    for (int b = 0; b < vocab; ++b) {
      const double expected = terms[kEntropy] != 0 ? dot(terms, directions(prediction, b))
                                                   : terms[kSoftmax] * prediction.softmax[b] -
                                                         terms[kSmoothing] / vocab;
      const double left = expected - values[b];
      if (Cell* cell = std::exchange(cell_at[b], nullptr)) {
        weight += cell->weight = left;
        continue;
      }
      const double soft = gradient.soft(a, b) + std::abs(terms[kSmoothing]) / vocab;
      const double size = std::max(soft, gradient.unit);
      const double beyond = std::abs(left) - gradient.slack({soft, 0, row.tokens, 0}) -
                            gradient.drift(row.tokens) * soft;
      // Where the softmax itself is not the planted one, only a large excess counts as a target.
      const bool is_target =
          fitted ? beyond > gradient.tolerance * size : beyond > soft + gradient.unit / 10;
      if (is_target && (b < first_sink || b >= first_sink + kNeverTargets)) {
        found.unintended.push_back({{a, b}, left});
        weight += left;
      } else {
        found.terms.unexplained = std::max(found.terms.unexplained, beyond / size);
      }
    }
    // Only a z-loss has a gradient that does not sum to zero over the vocabulary.
    row_sums.push_back(std::reduce(values.begin(), values.end()));
    z_directions.push_back(2 * prediction.log_z * weight);
    z_loss.add(z_directions.back(), row_sums.back());
    smoothing.add(weight, spread);
    entropy.add(std::abs(weight), terms[kEntropy]);
    most_tokens = std::max(most_tokens, row.tokens);
  }

  if (fitted) {
    found.terms.label_smoothing = smoothing.value();
    found.terms.entropy = entropy.value();
    const bool clear =
        2 * std::abs(z_loss.value()) > gradient.tolerance / 2 + gradient.drift(most_tokens);
    found.terms.z_loss = clear || gradient.loss.z_loss > 0 ? z_loss.value() : 0;
    for (int a = 0; a < vocab; ++a) {
      const double gap = std::abs(row_sums[a] - found.terms.z_loss * z_directions[a]);
      found.terms.unexplained =
          std::max(found.terms.unexplained, gap / std::max(found.rows[a].mass, gradient.unit) -
                                                2 * gradient.drift(found.rows[a].tokens));
    }
  }
  const bool smoothed = fitted && found.terms.label_smoothing < 1;
  const double kept = 1 - (smoothed ? found.terms.label_smoothing : gradient.loss.label_smoothing);
  for (UnintendedPair& pair : found.unintended) pair.weight /= kept;
  for (Row& row : found.rows) {
    for (Cell& cell : row.cells) cell.weight /= kept;
  }
  return found;
}

std::optional<double> apparent_temperature(const GradientRows& gradient) {
  const int a = std::ranges::max_element(gradient.rows, {},
                                         [](const Row& row) { return std::abs(row.total); }) -
                gradient.rows.begin();
  const std::vector<double> values = gradient.row(a);
  const auto& p = gradient.prediction(a).p;
  const auto sinks = p.begin() + gradient.batch.first_sink();
  const auto [low, high] = std::minmax_element(sinks, sinks + kSinks);
  const double temperature = gradient.loss.temperature * std::log(*high / *low) /
                             std::log(values[high - p.begin()] / values[low - p.begin()]);
  if (temperature > 0.05 && temperature < 100) return temperature;
  return std::nullopt;
}

}  // namespace xray::detail
