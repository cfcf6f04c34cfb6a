#include "xray/verdict/comparison.hpp"

#include <algorithm>
#include <cmath>

namespace xray::detail {

double mean_size(const Weights& weights) {
  double sum = 0;
  size_t count = 0;
  for (const auto& row : weights) {
    for (const double weight : row) sum += std::abs(weight);
    count += row.size();
  }
  return sum / count;
}

bool positive_by_row(const Weights& weights) {
  return std::ranges::all_of(weights, [](const auto& row) {
    return std::ranges::all_of(row, [&](double weight) { return weight > 0 && weight == row[0]; });
  });
}

double size_floor(const Weights& weights) {
  return positive_by_row(weights) ? 0 : mean_size(weights);
}

Comparison::Comparison(const Reading& reading, double tolerance)
    : reading(reading),
      tolerance(tolerance),
      total(reading.total_targets()),
      unit(mean_size(reading.weights)) {}

std::vector<double> Comparison::as_read(const Weights& expected) const {
  if (!std::ranges::equal(expected, reading.targets, {}, std::ranges::ssize)) return {};
  std::vector<double> flat;
  flat.reserve(total);
  for (const auto& row : expected) flat.insert(flat.end(), row.begin(), row.end());
  for (const auto& targets : reading.pooled) {
    double sum = 0;
    for (const int t : targets) sum += flat[t];
    for (const int t : targets) flat[t] = sum / targets.size();
  }
  return flat;
}

Fit Comparison::against(const Weights& expected, double scale, const OnMiss& on_miss) const {
  const std::vector<double> flat = as_read(expected);
  if (flat.empty()) return {false, NAN};
  const double floor = size_floor(expected) * std::abs(scale);
  Fit fit;
  auto next = flat.begin();
  for (size_t i = 0; i < expected.size(); ++i) {
    for (const double& measured : reading.weights[i]) {
      const double wanted = scale * *next++;
      const double gap = std::abs(measured - wanted);
      const bool fits = gap <= tolerance * std::max(std::abs(wanted), floor) + reading.rounding[i];
      fit.fits &= fits;
      if (!fits && on_miss) on_miss(i, &measured - reading.weights[i].data());
      if (gap * total > fit.gap || std::isnan(gap)) fit.gap = gap * total;
    }
  }
  return fit;
}

bool Comparison::matches(const Weights& expected) const {
  // Rounding averages out over the tokens, so in the fine types the scale gets no allowance.
  return against(expected).fits &&
         (is_half(reading.precision) || std::abs(scale_of(expected) - 1) <= tolerance);
}

double Comparison::scale_of(const Weights& expected) const {
  const std::vector<double> flat = as_read(expected);
  if (flat.empty()) return NAN;
  double product = 0;
  double excess = 0;
  double square = 0;
  auto next = flat.begin();
  for (const auto& row : reading.weights) {
    for (const double measured : row) {
      const double wanted = *next++;
      product += measured * wanted;
      excess += (measured - wanted) * wanted;
      square += wanted * wanted;
    }
  }
  // Summing the differences keeps a factor near 1 exact over millions of terms.
  return std::abs(product) > square / 2 ? 1 + excess / square : product / square;
}

}  // namespace xray::detail
