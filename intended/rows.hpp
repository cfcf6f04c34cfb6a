// Arithmetic, input checks and views of a split that the closed forms share.
#pragma once

#include <cmath>
#include <initializer_list>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "intended/require.hpp"

namespace xray::detail {

/// A value this close to a clip edge or a hinge counts as lying on it.
inline constexpr double kOnEdge = 1e-12;

inline double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
inline double sigmoid_slope(double x) { return sigmoid(x) * sigmoid(-x); }
inline double log_sigmoid(double x) {
  return std::min(x, 0.0) - std::log1p(std::exp(-std::abs(x)));
}

inline double sum(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

/// The value of that name. Refuses any other name, and lists the known ones.
template <class Value>
Value named(std::string_view operation, std::string_view setting, std::string_view name,
            std::initializer_list<std::pair<std::string_view, Value>> known) {
  for (const auto& [key, value] : known) {
    if (key == name) return value;
  }
  std::string names;
  for (const auto& entry : known) names += intended::text(names.empty() ? "" : ", ", entry.first);
  throw std::invalid_argument(intended::text(operation, ": unknown ", setting, " \"", name,
                                             "\". The known ones are ", names, "."));
}

/// N. Refuses negative counts and N = 0.
double total_targets(std::string_view operation, const std::vector<int>& targets);

void require_finite(std::string_view operation, std::string_view name, double value);
void require_positive(std::string_view operation, std::string_view name, double value);

/// Refuses values that are not finite or whose rows differ in size from those of `like`.
void require_like(std::string_view operation, std::string_view name, const Weights& values,
                  const Weights& like);

/// first - second, token by token.
Weights difference(const Weights& first, const Weights& second);

/// The checked split, or one micro-batch of all rows in place of an empty one.
Split split_or_whole(std::string_view operation, const Split& split, size_t rows);

/// The lists, one after another. For a split, these are the micro-batches of all ranks.
template <class Item>
std::vector<Item> joined(const std::vector<std::vector<Item>>& lists) {
  std::vector<Item> all;
  for (const auto& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

/// Each rank's rows, whatever their micro-batch.
std::vector<std::vector<int>> rows_by_rank(const Split& split);

/// The size of each group. See Rollouts::group_sizes.
std::vector<int> group_sizes_of(std::string_view operation, const std::vector<int>& sizes,
                                size_t rows);

}  // namespace xray::detail
