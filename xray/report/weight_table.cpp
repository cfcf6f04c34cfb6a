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

/// The relative rounding of float64 arithmetic, with room for long sums.
constexpr double kArithmetic = 1e-13;

/// The smallest and the largest of some values of w · N.
class Range {
 public:
  explicit Range(int decimals) : decimals_(decimals), smallest_(0.5 * std::pow(10.0, -decimals)) {}

  void add(const std::vector<double>& values, double factor, double rounding) {
    for (double value : values) {
      value *= factor;
      if (std::abs(value) <= std::min(rounding, smallest_)) value = 0;
      low_ = std::min(low_, value);
      high_ = std::max(high_, value);
    }
  }

  bool is_one_value() const { return written(low_) == written(high_); }

  std::string words(std::string_view unit = "") const {
    if (low_ > high_) return "-";
    return text(written(low_), unit, is_one_value() ? "" : text(" to ", written(high_), unit));
  }

 private:
  std::string written(double value) const {
    const std::string usual = fixed(value, decimals_);
    return value != 0 && usual == fixed(0, decimals_) ? rounded(value, 2) : usual;
  }

  int decimals_;
  double smallest_;
  double low_ = INFINITY;
  double high_ = -INFINITY;
};

Range measured_range(const Reading& reading, size_t begin, size_t end, int decimals) {
  const double total = reading.total_targets();
  const std::vector<double> rounding = rounding_on_zero(reading);
  Range range(decimals);
  for (size_t i = begin; i < end; ++i) range.add(reading.weights[i], total, rounding[i]);
  return range;
}

}  // namespace

int decimals_for(const Reading& reading, const Weights& intended) {
  double gap = 0;
  for (size_t i = 0; i < intended.size(); ++i) gap = std::max(gap, row_gap(reading, intended, i));
  gap *= reading.total_targets();
  if (!(gap > (reading.precise.empty() ? reading.tolerance : kSmallestFactor) / 2)) return 2;
  return std::clamp(1 - std::floor(std::log10(gap) + 1e-6), 2.0, 12.0);
}

std::vector<double> rounding_on_zero(const Reading& reading) {
  double largest = 0;
  for (const auto& row : reading.weights) {
    for (const double weight : row) largest = std::max(largest, std::abs(weight));
  }
  // An unintended target shares its row of the gradient with the target at the same position.
  double unintended = 0;
  for (const UnintendedTarget& target : reading.unintended) {
    unintended = std::max(unintended, std::abs(target.weight));
  }
  const double common = kArithmetic * largest + facts(reading.precision).roundoff * unintended;
  const double total = reading.total_targets();
  std::vector<double> rounding = reading.rounding;
  for (double& each : rounding) each = (each + common) * total;
  return rounding;
}

std::string range_of(const std::vector<double>& values, int decimals, double rounding) {
  Range range(decimals);
  range.add(values, 1, rounding);
  return range.words();
}

std::string range_of(const Reading& reading, size_t begin, size_t end, int decimals) {
  return measured_range(reading, begin, end, decimals).words();
}

std::string weight_range(const Reading& reading, int decimals) {
  const Range range = measured_range(reading, 0, reading.weights.size(), decimals);
  return (range.is_one_value() ? "every weight is " : "weights run from ") + range.words("/N");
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

  const std::vector<double> rounding = rounding_on_zero(reading);
  double intended_rounding = 0;
  for (const auto& row : intended) {
    for (const double weight : row) {
      intended_rounding = std::max(intended_rounding, kArithmetic * std::abs(weight) * total);
    }
  }
  const auto cell = [&](const std::vector<double>& row, double zero_up_to) {
    Range range(decimals);
    range.add(row, total, zero_up_to);
    return range.words();
  };
  std::vector<std::string> measured, wanted;
  std::vector<double> means;
  int width = 3;
  int wanted_width = 8;
  double longest = 0;
  for (const auto& [gap, i] : shown) {
    measured.push_back(cell(reading.weights[i], rounding[i]));
    wanted.push_back(cell(intended[i], intended_rounding));
    double sum = 0;
    for (const double weight : reading.weights[i]) sum += std::abs(weight) * total;
    means.push_back(sum / std::max(reading.targets[i], 1));
    width = std::max<int>(width, measured.back().size());
    wanted_width = std::max<int>(wanted_width, wanted.back().size());
    longest = std::max(longest, means.back());
  }
  const int seq_width = std::max<int>(5, text(shown.back().second).size() + 2);
  const auto beside = [&](const std::string& words) {
    return with_intended ? text("  ", std::setw(wanted_width), words) : "";
  };
  // setw counts bytes, and the dot in "w·N" takes two.
  std::string table = text(std::setw(seq_width), "seq", "  targets  ", std::setw(width + 1), "w·N",
                           beside("intended"), "\n");
  for (size_t r = 0; r < shown.size(); ++r) {
    const size_t i = shown[r].second;
    table += text(std::setw(seq_width), i, std::setw(9), reading.targets[i], "  ", std::setw(width),
                  measured[r], beside(wanted[r]));
    const double blocks = means[r] * std::min<double>(kBarUnit, kLongestBar / longest) + 1e-6;
    for (int block = 0; block + 0.5 <= blocks; ++block) table += block == 0 ? "  █" : "█";
    table += "\n";
  }
  if (shown.size() < intended.size()) {
    table += text("  … the worst ", shown.size(), " of ", intended.size(), " sequences\n");
  }
  return table;
}

}  // namespace xray::detail
