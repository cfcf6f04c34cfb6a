#include <algorithm>
#include <cmath>

#include "xray/verdict/diagnosis.hpp"

namespace xray::detail {

double RowLevels::scale_of(const std::vector<double>& weights) const {
  double measured = 0;
  double expected = 0;
  for (size_t i = 0; i < level.size(); ++i) {
    if (std::isinf(slack[i])) continue;
    measured += kept[i] * level[i];
    expected += kept[i] * weights[i];
  }
  return measured / expected;
}

bool RowLevels::fits(const std::vector<double>& weights, double scale) const {
  for (size_t i = 0; i < level.size(); ++i) {
    if (std::isfinite(slack[i]) && !(std::abs(level[i] - scale * weights[i]) <= slack[i])) {
      return false;
    }
  }
  return std::isfinite(scale);
}

RowLevels row_levels(const Comparison& comparison, const Weights& intended) {
  const Reading& reading = comparison.reading;
  const bool plain = positive_by_row(intended);
  const double least = plain ? 0 : comparison.tolerance * mean_size(intended);
  const double floor = plain ? 0 : comparison.unit;
  std::vector<bool> pooled(comparison.total);
  for (const auto& targets : reading.pooled) {
    for (const int t : targets) pooled[t] = true;
  }

  RowLevels rows;
  for (size_t i = 0, first = 0; i < intended.size(); first += intended[i++].size()) {
    const auto& measured = reading.weights[i];
    const int count = measured.size();
    const double nothing =
        2 * reading.rounding[i] + std::min(comparison.tolerance, 1e-6) * comparison.unit;
    const auto is_lost = [&](int t) {
      return std::abs(measured[t]) <= nothing && std::abs(intended[i][t]) > least;
    };
    const auto shape = [&](int t) { return plain ? 1 : intended[i][t] * comparison.total; };
    int& lost = rows.lost.emplace_back();
    double product = 0;
    double square = 0;
    double largest = 0;
    for (int t = 0; t < count; ++t) {
      lost += is_lost(t);
      if (is_lost(t) || pooled[first + t] || std::abs(intended[i][t]) <= least) continue;
      product += measured[t] * shape(t);
      square += shape(t) * shape(t);
      largest = std::max(largest, std::abs(shape(t)));
    }
    const double level = square > 0 ? product / square : 0;
    const auto allowed = [&](double size) {
      return comparison.tolerance * std::max(std::abs(size), floor) + reading.rounding[i];
    };
    for (int t = 0; t < count; ++t) {
      if (is_lost(t) || pooled[first + t]) continue;
      rows.flat &= std::abs(measured[t] - level * shape(t)) <= allowed(level * shape(t));
    }
    int& lost_first = rows.lost_first.emplace_back();
    int& lost_last = rows.lost_last.emplace_back();
    while (lost_first < count && is_lost(lost_first)) ++lost_first;
    while (lost_last < count && is_lost(count - 1 - lost_last)) ++lost_last;

    rows.level.push_back(level);
    rows.slack.push_back(square > 0 ? allowed(level * largest) / largest : INFINITY);
    rows.wanted.push_back(plain && count > 0 ? intended[i][0] : 1 / comparison.total);
    rows.kept.push_back(count - lost);
  }
  return rows;
}

RowLevels with_precise_levels(RowLevels rows, const FactorCheck& factors, double least_slack) {
  for (size_t i = 0; i < factors.factors.size(); ++i) {
    if (std::isnan(factors.factors[i])) continue;
    rows.level[i] = factors.factors[i] * rows.wanted[i];
    rows.slack[i] = std::max(factors.errors[i], least_slack) * std::abs(rows.level[i]);
  }
  return rows;
}

}  // namespace xray::detail
