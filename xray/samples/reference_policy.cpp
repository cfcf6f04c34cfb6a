#include "xray/samples/reference_policy.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

namespace xray::detail {
namespace {

/// The other policy cannot give many tokens much more probability than the policy does.
constexpr double kLowestLogRatio = -1.5;
constexpr double kHighestLogRatio = 6;

/// Where the logits of a sequence's last tokens stand in ProbeWeights::logits.
std::vector<size_t> logit_indices(const Batch& batch, const ProbeWeights& planted, size_t row,
                                  size_t length) {
  const auto ids = batch.ids(row).last(length + 1);
  std::vector<size_t> logits(length);
  for (size_t t = 0; t < length; ++t) {
    logits[t] = static_cast<size_t>(planted.carrier[ids[t]]) * planted.vocab + ids[t + 1];
  }
  return logits;
}

/// The log-ratio for each logit that a completion token uses. The first token to use a logit sets
/// it. Where totals matter, short rows go first, since they have the fewest logits to reach theirs
/// with.
std::vector<std::optional<double>> assign_log_ratios(const Batch& batch,
                                                     const ProbeWeights& planted,
                                                     const LogRatioGoal& goal) {
  std::vector<size_t> order(goal.log_ratios.size());
  std::iota(order.begin(), order.end(), 0);
  if (goal.keeps_totals) {
    std::ranges::stable_sort(order, {}, [&](size_t i) { return goal.log_ratios[i].size(); });
  }
  std::vector<std::optional<double>> assigned(planted.logits.size());
  for (const size_t i : order) {
    const auto& wanted = goal.log_ratios[i];
    const auto logits = logit_indices(batch, planted, i, wanted.size());
    double missed = 0;
    int free = 0;
    for (size_t t = 0; t < logits.size(); ++t) {
      missed += wanted[t] - assigned[logits[t]].value_or(wanted[t]);
      free += !assigned[logits[t]];
    }
    for (size_t t = 0; t < logits.size(); ++t) {
      if (assigned[logits[t]]) continue;
      assigned[logits[t]] = std::clamp(wanted[t] + (goal.keeps_totals ? missed / free : 0),
                                       kLowestLogRatio, kHighestLogRatio);
    }
  }
  return assigned;
}

/// A float64 probe gets float32 values too, which stay exact if the step casts its logits.
double exact_in(Precision type, double value) {
  const double roundoff = facts(std::max(type, Precision::float32)).roundoff;
  const double step = std::ldexp(2 * roundoff, std::ilogb(std::max(std::abs(value), 1.0)));
  return std::round(value / step) * step;
}

}  // namespace

ProbeWeights reference_policy(const Batch& batch, const ProbeWeights& policy, const TokenLoss& loss,
                              const LogRatioGoal& goal, Precision type) {
  const auto assigned = assign_log_ratios(batch, policy, goal);
  const auto predicted = predictions(policy, loss);
  ProbeWeights other = policy;
  if (!loss.model_logits.empty()) other.logits = loss.model_logits;
  for (size_t c = 0; c < kCarriers; ++c) {
    const size_t first = c * policy.vocab;
    // The unassigned logits move together, so that the probabilities still add up to 1.
    double unassigned = 0;
    double left = 1;
    for (int id = 0; id < policy.vocab; ++id) {
      const double p = predicted[c].p[id];
      if (assigned[first + id]) {
        left -= p * std::exp(-*assigned[first + id]);
      } else {
        unassigned += p;
      }
    }
    const double rest = -std::log(std::max(left / unassigned, 1e-2));
    for (int id = 0; id < policy.vocab; ++id) {
      double& logit = other.logits[first + id];
      logit = exact_in(type, logit - loss.temperature * assigned[first + id].value_or(rest));
    }
  }
  return other;
}

Weights completion_log_probs(const Batch& batch, const ProbeWeights& planted, const TokenLoss& loss,
                             const std::vector<int>& lengths) {
  Weights rows = target_log_probabilities(batch, planted, loss);
  for (size_t i = 0; i < rows.size(); ++i)
    rows[i].erase(rows[i].begin(), rows[i].end() - lengths[i]);
  return rows;
}

}  // namespace xray::detail
