// Faults that enter after the backward passes, found by comparing their sum with the update.
#include <algorithm>
#include <cmath>

#include "xray/report/select_sequences.hpp"
#include "xray/updates/update_causes.hpp"
#include "xray/verdict/comparison.hpp"

namespace xray::detail {
namespace {

/// The factor from the backward passes to the update, for each micro-batch that has weight. Empty
/// unless these factors account for the whole update.
std::vector<double> microbatch_factors(const UpdateRecord& record, double tolerance) {
  const Reading& backward = record.backward;
  if (backward.split.size() != 1) return {};
  std::vector<double> factors;
  Weights expected = times(backward.weights, 0);
  for (const auto& pass : backward.split[0]) {
    double product = 0;
    double square = 0;
    for (const int i : pass) {
      for (size_t t = 0; t < backward.weights[i].size(); ++t) {
        product += record.applied.weights[i][t] * backward.weights[i][t];
        square += backward.weights[i][t] * backward.weights[i][t];
      }
    }
    if (square == 0) continue;
    factors.push_back(product / square);
    for (const int i : pass) expected[i] = times({backward.weights[i]}, factors.back())[0];
  }
  if (!Comparison(record.applied, 2 * tolerance).against(expected).fits) return {};
  return factors;
}

/// Whether the update has the sequences of the first or the last micro-batch, and no others.
bool keeps_only(const UpdateRecord& record, bool first) {
  const auto& passes = record.backward.split[0];
  std::vector<int> kept = first ? passes.front() : passes.back();
  std::ranges::sort(kept);
  const std::vector<int> ran = weighted_sequences(record.backward);
  return !without(ran, kept).empty() &&
         weighted_sequences(record.applied) == without(ran, without(ran, kept));
}

std::optional<Cause> rounding_fault(const UpdateRecord& record, double tolerance) {
  const Reading& applied = record.applied;
  if (!(record.backward.residual <= tolerance)) return std::nullopt;
  const Comparison comparison(applied, 2 * tolerance);
  const Weights& summed = record.backward.weights;
  const double scale = comparison.scale_of(summed);
  const bool uneven = !comparison.against(summed, scale).fits;
  // Rounding alone is small, and a sum that has stopped growing needs many terms.
  const Precision type = record.half_type.value_or(Precision::bfloat16);
  const bool small = Comparison(applied, facts(type).tolerance * std::sqrt(record.backward_passes))
                         .against(summed, scale)
                         .fits;
  const bool stalled = record.half_type && record.backward_passes * facts(type).roundoff > 1;
  const bool rounded = uneven && small && applied.min_cos > 1 - facts(type).roundoff &&
                       !(applied.terms.unexplained <= tolerance);
  if (!rounded && !(stalled && (uneven || scale < 1 - tolerance))) return std::nullopt;
  return update_cause::low_precision_accumulator(record.half_type);
}

}  // namespace

std::optional<Cause> diagnose_update(const UpdateRecord& record, double tolerance) {
  const Reading& applied = record.applied;
  if (record.backward.no_reading || applied.no_reading) return std::nullopt;

  const std::vector<int> stale =
      without(weighted_sequences(applied),
              either(weighted_sequences(record.backward), fed_sequences(record.backward)));
  if (!stale.empty() && applied.unintended_totals.empty() && applied.split.size() <= 1) {
    return update_cause::stale_gradient(record.among_all(stale));
  }
  if (const auto cause = rounding_fault(record, tolerance)) return cause;

  const std::vector<double> factors = microbatch_factors(record, tolerance);
  if (factors.size() < 2) return std::nullopt;
  // Clipping after each micro-batch also leaves little but the last one, though never nothing.
  const auto [low, high] = std::ranges::minmax(factors);
  const bool clipped = applied.shape_only && factors[factors.size() - 2] > 1e-6 * high;
  for (const bool first : {true, false}) {
    if (!clipped && keeps_only(record, first)) {
      return update_cause::one_microbatch_only(first, factors.size());
    }
  }
  const bool unequal = high - low > 4 * tolerance * high;
  if (unequal && high <= 1 + tolerance && (applied.shape_only || low > tolerance * high) &&
      (applied.shape_only || std::ranges::is_sorted(factors))) {
    return update_cause::clipped_inside_accumulation();
  }
  return std::nullopt;
}

}  // namespace xray::detail
