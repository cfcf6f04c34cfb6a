#include "xray/report/weight_table.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>

#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

constexpr size_t kMostRows = 12;
constexpr size_t kWorstRows = 8;
constexpr int kBarUnit = 6;
constexpr int kLongestBar = 30;

double row_gap(const Reading& reading, const Weights& intended, size_t i) {
  double gap = 0;
  for (size_t t = 0; t < intended[i].size(); ++t) {
    gap = std::max(gap, std::abs(reading.weights[i][t] - intended[i][t]));
  }
  return gap;
}

}  // namespace

int decimals_for(const Reading& reading, const Weights& intended) {
  double gap = 0;
  for (size_t i = 0; i < intended.size(); ++i) gap = std::max(gap, row_gap(reading, intended, i));
  gap *= reading.total_targets();
  if (!(gap > (reading.precise.empty() ? reading.tolerance : kSmallestFactor) / 2)) return 2;
  return std::clamp(1 - std::floor(std::log10(gap) + 1e-6), 2.0, 12.0);
}

std::string range_of(const std::vector<double>& row, double total, int decimals) {
  if (row.empty()) return "-";
  const auto [low, high] = std::ranges::minmax(row);
  const std::string from = fixed(low * total, decimals);
  const std::string to = fixed(high * total, decimals);
  return from == to ? from : from + " to " + to;
}

std::string weight_range(const Reading& reading, int decimals) {
  double low = INFINITY;
  double high = -INFINITY;
  for (const auto& row : reading.weights) {
    for (const double weight : row) {
      low = std::min(low, weight);
      high = std::max(high, weight);
    }
  }
  const std::string from = fixed(low * reading.total_targets(), decimals);
  const std::string to = fixed(high * reading.total_targets(), decimals);
  return from == to ? text("every weight is ", from, "/N")
                    : text("weights run from ", from, "/N to ", to, "/N");
}

std::string weight_table(const Reading& reading, const Weights& intended) {
  const double total = reading.total_targets();
  const int decimals = decimals_for(reading, intended);
  const bool with_intended = intended != intended::token_mean(reading.targets);
  std::vector<std::pair<double, size_t>> shown;
  for (size_t i = 0; i < intended.size(); ++i) {
    // Rounded, so that rows with the same fault are listed from the first on.
    const double gap = row_gap(reading, intended, i) * total * std::pow(10, decimals);
    shown.emplace_back(-std::round(gap), i);
  }
  if (shown.size() > kMostRows) {
    std::ranges::nth_element(shown, shown.begin() + kWorstRows);
    shown.resize(kWorstRows);
  }
  std::ranges::sort(shown, {}, [](const auto& row) { return row.second; });

  std::vector<std::string> measured, wanted;
  std::vector<double> means;
  int width = 3;
  int wanted_width = 8;
  double longest = 0;
  for (const auto& [gap, i] : shown) {
    measured.push_back(range_of(reading.weights[i], total, decimals));
    wanted.push_back(range_of(intended[i], total, decimals));
    double sum = 0;
    for (const double weight : reading.weights[i]) sum += std::abs(weight) * total;
    means.push_back(sum / std::max(reading.targets[i], 1));
    width = std::max<int>(width, measured.back().size());
    wanted_width = std::max<int>(wanted_width, wanted.back().size());
    longest = std::max(longest, means.back());
  }
  const int seq_width = std::max<int>(5, text(shown.back().second).size() + 2);
  const auto beside = [&](const std::string& cell) {
    return with_intended ? text("  ", std::setw(wanted_width), cell) : "";
  };
  // The dot takes two bytes.
  std::string table = text(std::setw(seq_width), "seq", "  targets  ", std::setw(width + 1), "w·N",
                           beside("intended"), "\n");
  for (size_t r = 0; r < shown.size(); ++r) {
    const size_t i = shown[r].second;
    table += text(std::setw(seq_width), i, std::setw(9), reading.targets[i], "  ", std::setw(width),
                  measured[r], beside(wanted[r]));
    const double cells = means[r] * std::min<double>(kBarUnit, kLongestBar / longest) + 1e-6;
    for (int cell = 0; cell + 0.5 <= cells; ++cell) table += cell == 0 ? "  █" : "█";
    table += "\n";
  }
  if (shown.size() < intended.size()) {
    table += text("  … the worst ", shown.size(), " of ", intended.size(), " sequences\n");
  }
  return table;
}

}  // namespace xray::detail
