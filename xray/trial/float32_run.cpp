#include "xray/trial/float32_run.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "xray/updates/update_record.hpp"
#include "xray/verdict/factor_check.hpp"

namespace xray::detail {
namespace {

bool could_hide_a_fault(const Reading& reading) {
  // A tolerance that the user has given replaces the check of small factors.
  if (!is_half(reading.precision) || reading.tolerance != facts(reading.precision).tolerance ||
      !is_pure(reading) || !reading.findings.empty() || reading.shape_only) {
    return false;
  }
  // Weights this near to 1/N may be a small factor, or 1/N rounded to the half type.
  const double total = reading.total_targets();
  const auto near_the_mean = [&](const std::vector<double>& row) {
    const double off = std::abs(std::reduce(row.begin(), row.end()) / row.size() * total - 1);
    return off > kSmallestFactor / 2 && off < 2 * facts(reading.precision).roundoff;
  };
  return reading.half_softmax || std::ranges::any_of(reading.weights, near_the_mean) ||
         !std::ranges::equal(reading.precise, reading.targets, {}, std::ranges::ssize);
}

bool agrees(const Reading& half, const Reading& fine) {
  if (fine.no_reading || is_half(fine.precision) || fine.targets != half.targets ||
      !Comparison(half, half.tolerance).against(fine.weights).fits) {
    return false;
  }
  const FactorCheck::Result factors = check_factors(half, fine.weights).result;
  return factors == FactorCheck::matches || factors == FactorCheck::skipped;
}

void take_weights(const Reading& fine, Reading& half) {
  std::vector<bool> pooled(fine.total_targets());
  for (const auto& pool : fine.pooled) {
    for (const int t : pool) pooled[t] = true;
  }
  half.weights = fine.weights;
  half.rounding = fine.rounding;
  half.half_softmax = false;
  half.from_float32 = true;
  half.undone_factor = 1;
  half.precise.assign(fine.targets.size(), {});
  for (size_t i = 0, flat = 0; i < fine.weights.size(); ++i) {
    for (int t = 0; t < fine.targets[i]; ++t) {
      if (pooled[flat++] || fine.weights[i][t] == 0) continue;
      const double rounding = fine.rounding[i] / std::abs(fine.weights[i][t]);
      half.precise[i].push_back({t, fine.tolerance + rounding, rounding});
    }
  }
  half.notes.emplace_back("The weights are those of a second run in float32, which agrees.");
}

}  // namespace

bool wants_float32_run(const std::vector<Reading>& half) {
  return std::ranges::any_of(half, could_hide_a_fault);
}

std::vector<Reading> refined(std::vector<Reading> half, const std::vector<Reading>& in_float32) {
  if (in_float32.size() != half.size()) return half;
  for (size_t i = 0; i < half.size(); ++i) {
    const Reading& fine = in_float32[i];
    if (!could_hide_a_fault(half[i]) || !agrees(half[i], fine)) continue;
    if (is_pure(fine)) take_weights(fine, half[i]);
    // A term of the loss that is too small for the half type is there all the same.
    for (const Cause& term : fine.residual_causes) {
      if (term.id == "z-loss" || term.id == "label-smoothing" || term.id == "entropy-term") {
        half[i].findings.push_back(term);
      }
    }
  }
  return half;
}

}  // namespace xray::detail
