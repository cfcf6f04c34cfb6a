// The verdict on one update, and the stage at which its fault enters.
#include <algorithm>

#include "xray/support/require.hpp"
#include "xray/updates/update_causes.hpp"
#include "xray/updates/update_text.hpp"
#include "xray/verdict/comparison.hpp"
#include "xray/verdict/message.hpp"
#include "xray/verdict/objectives.hpp"

namespace xray {
namespace detail {
namespace {

bool has_proportions(const Reading& reading, const Weights& intended, double tolerance) {
  const Comparison comparison(reading, tolerance);
  return reading.residual <= tolerance &&
         comparison.against(intended, comparison.scale_of(intended)).fits;
}

/// A gradient that lacks only a common factor may be waiting for its division. It is at fault only
/// if the update has the same weights.
Stage stage_of(const UpdateRecord& record, const Objective& intended, const Verdict& of_gradient,
               double tolerance) {
  if (record.surplus) return Stage::update;
  if (of_gradient.outcome == Outcome::no_reading) return Stage::none;
  if (of_gradient.passed()) return Stage::update;
  const Reading& gradient = record.gradient();
  if (gradient.no_reading || !has_proportions(gradient, intended.weights, of_gradient.tolerance)) {
    return Stage::gradient;
  }
  const bool same = Comparison(record.applied, 2 * tolerance).against(gradient.weights).fits;
  return same ? Stage::gradient : Stage::update;
}

/// The update with what its gradient shows and its weights cannot: faults in the head's gradient or
/// in the columns that hold planted values.
Reading with_gradient_faults(const UpdateRecord& record) {
  Reading applied = record.applied;
  if (!record.handed || applied.no_reading || !applied.residual_causes.empty()) return applied;
  applied.residual_causes = record.handed->residual_causes;
  if (!applied.residual_causes.empty()) {
    applied.residual = std::max(applied.residual, record.handed->residual);
  }
  return applied;
}

/// Puts a fault that enters after backward in place of the causes that describe its symptoms.
void lead_with(const Cause& cause, const Verdict& of_backward, bool backward_wrong,
               Verdict& verdict) {
  verdict.causes = {cause};
  verdict.groups.clear();
  if (!backward_wrong) return;
  verdict.causes.insert(verdict.causes.end(), of_backward.causes.begin(), of_backward.causes.end());
}

}  // namespace

Checked checked_update(const Update& update, const std::optional<Objective>& given,
                       std::optional<double> tolerance) {
  const UpdateRecord& record = update.record();
  const Report report = make_report(with_gradient_faults(record));
  const Objective intended = given ? *given : token_mean_objective(report);
  UpdateVerdict verdict{check_weights(report, intended, tolerance)};
  if (verdict.outcome == Outcome::fail) {
    const Verdict of_gradient = check_weights(update.gradient(), intended, tolerance);
    verdict.enters = stage_of(record, intended, of_gradient, verdict.tolerance);
    if (!record.applied.findings.empty() && !record.surplus) {
      verdict.enters = record.applied.no_reading ? Stage::update : verdict.enters;
    } else if (const auto cause = diagnose_update(record, verdict.tolerance);
               cause && !record.surplus) {
      const Verdict of_backward = check_weights(make_report(record.backward), intended, tolerance);
      // A stale gradient brings sequences that the backward passes never had.
      const bool wrong = cause->id != "stale-gradient" && of_backward.outcome == Outcome::fail &&
                         !has_proportions(record.backward, intended.weights, verdict.tolerance);
      lead_with(*cause, of_backward, wrong, verdict);
      if (!wrong && !record.handed) verdict.enters = Stage::update;
    } else if (!record.surplus && !record.rate_seen && of_gradient.passed() &&
               has_proportions(record.applied, intended.weights, verdict.tolerance)) {
      verdict.causes = {update_cause::declared_rate(verdict.scale)};
    }
    verdict.message = verdict_message(report.reading(), intended, verdict) +
                      stage_line(record, verdict.enters, of_gradient);
  }
  return {std::move(verdict), report, intended};
}

}  // namespace detail

UpdateVerdict check_update(const Update& update, std::optional<double> tolerance) {
  return detail::checked_update(update, std::nullopt, tolerance).verdict;
}

UpdateVerdict check_update(const Update& update, const Objective& intended,
                           std::optional<double> tolerance) {
  return detail::checked_update(update, intended, tolerance).verdict;
}

}  // namespace xray
