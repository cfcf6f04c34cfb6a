#include "xray/oom/oom_causes.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "xray/report/reading_causes.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray::detail::oom {
namespace {

using Sums = std::vector<double>;

Sums row_sums(const Weights& weights) {
  Sums sums;
  for (const auto& row : weights) sums.push_back(std::reduce(row.begin(), row.end()));
  return sums;
}

double sum_over(const std::vector<int>& sequences, const Sums& sums) {
  double total = 0;
  for (const int sequence : sequences) total += sums[sequence];
  return total;
}

std::string named(const std::vector<int>& sequences) {
  if (sequences.empty()) return "no sequence";
  return (sequences.size() == 1 ? "sequence " : "sequences ") + listed(sequences);
}

Cause samples_lost(const std::string& which) {
  return {"oom-samples-lost", text("the recovery loses samples: ", which, "."),
          "replay every sequence whose gradient is gone, and split the original batch, not the "
          "micro-batch that failed."};
}

/// Whether a sequence went through a backward pass again, on top of its earlier gradient.
bool replays_onto_gradient(const FaultLog& log) {
  std::set<int> summed;
  std::vector<int> waiting;
  bool recovering = false;
  for (const SweptPass& pass : log.passes) {
    if (recovering && !pass.inherits_gradient) summed.clear();
    recovering = pass.failed;
    waiting.insert(waiting.end(), pass.sequences.begin(), pass.sequences.end());
    if (pass.first_in_backward > 0) {
      for (const int sequence : waiting) {
        if (summed.contains(sequence)) return true;
      }
      summed.insert(waiting.begin(), waiting.end());
    }
    if (pass.first_in_backward > 0 || pass.failed) waiting.clear();
  }
  return false;
}

/// Whether each of the smaller micro-batches of the retry has the total weight that a full-size one
/// has in the run without a fault.
bool parts_weigh_as_wholes(const FaultLog& clean, const FaultLog& log, const Sums& measured,
                           const Sums& intended, double tolerance) {
  bool any = false;
  for (auto part = log.passes.rbegin(); part != log.passes.rend() && !part->failed; ++part) {
    const double weight = sum_over(part->sequences, measured);
    if (weight == 0) continue;
    const auto same = [&](const SweptPass& whole) {
      return std::abs(weight / sum_over(whole.sequences, intended) - 1) <= tolerance;
    };
    if (std::ranges::none_of(clean.passes, same)) return false;
    any = true;
  }
  return any;
}

}  // namespace

std::vector<Cause> diagnose(const FaultLog& clean, const FaultLog& log, const Report& report,
                            const Weights& intended, const Verdict& verdict) {
  const std::string& found = verdict.causes.front().id;
  if (found == reading_cause::no_gradient().id || found == reading_cause::zero_gradient().id ||
      found == reading_cause::gradient_never_applied().id) {
    return {samples_lost("the step ends without making its update")};
  }
  if (verdict.outcome == Outcome::no_reading) return verdict.causes;

  const Sums measured = row_sums(report.weights());
  const Sums wanted = row_sums(intended);
  std::vector<int> lost;
  std::vector<double> ratios;
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i] == 0) continue;
    ratios.push_back(measured[i] / wanted[i]);
    if (std::abs(ratios.back()) <= verdict.tolerance) lost.push_back(static_cast<int>(i));
  }

  std::vector<Cause> causes;
  if (!lost.empty()) causes.push_back(samples_lost("nothing is learnt from " + named(lost)));
  if (replays_onto_gradient(log)) {
    causes.push_back({"oom-partial-gradients",
                      "partial gradients are kept: the retry adds to what the failed attempt had "
                      "already summed. A backward pass that fails has reached some parameters and "
                      "not others.",
                      "clear the gradients after the error, and replay the whole update."});
  }
  if (!causes.empty()) return causes;

  const bool rescaled = !ratios.empty() && std::abs(ratios[0] - 1) > verdict.tolerance &&
                        std::ranges::all_of(ratios, [&](double ratio) {
                          return std::abs(ratio / ratios[0] - 1) <= verdict.tolerance;
                        });
  const bool as_wholes = parts_weigh_as_wholes(clean, log, measured, wanted, verdict.tolerance);
  if (rescaled || as_wholes) {
    return {{"oom-old-normaliser",
             as_wholes ? "the old normaliser is kept: each smaller micro-batch weighs as much as a "
                         "whole one did before the error."
                       : text("every weight is ", rounded(ratios[0]),
                              " times the intended one, as when a count or a divisor from the "
                              "failed attempt is kept."),
             "sum the token losses, and divide by the targets of the whole update, counted once "
             "before the first attempt."}};
  }
  causes = verdict.causes;
  causes.insert(causes.begin(), {"oom-weights-changed",
                                 "the weights are right without a fault, and wrong after it.",
                                 "make the weights independent of how the batch is split."});
  return causes;
}

Cause not_recovered(const FaultLog& log, const std::string& error) {
  const std::string first_line = error.substr(0, error.find('\n'));
  const SweptPass& last = log.passes.back();
  if (!last.failed) {
    return {"oom-not-recovered", text("the retry throws: ", first_line),
            "start the retry from a new forward pass, with nothing kept from the failed attempt."};
  }
  return {"oom-not-recovered",
          text("the step ends with an exception after ", counted(log.faults, "fault"),
               ", at a micro-batch of ", named(last.sequences), ": ", first_line),
          "catch the out-of-memory error around both forward and backward, and retry with smaller "
          "micro-batches, down to one sequence."};
}

Cause update_skipped() {
  return {"oom-samples-lost", "the step catches the error, and ends without making its update.",
          "let an error from the optimizer end the run, or call the optimizer again."};
}

Cause endless_retry(const FaultLog& log, const FaultPlan& plan) {
  if (log.faults < plan.max_faults) {
    return {"oom-endless-retry",
            text("a retry that never ends: the step called the model ", plan.max_passes,
                 " more times after its last fault, and was stopped."),
            "leave the retry loop once an attempt succeeds."};
  }
  const SweptPass& last = *std::find_if(log.passes.rbegin(), log.passes.rend(),
                                        [](const SweptPass& pass) { return pass.failed; });
  return {"oom-endless-retry",
          text("a retry that never ends: after ", log.faults,
               " faults the step was still trying a micro-batch of ", named(last.sequences), "."),
          plan.is_smallest(last) ? "give up, with an error, when one sequence does not fit."
                                 : "make the micro-batch smaller on every retry."};
}

Cause ranks_out_of_step() {
  return {"oom-ranks-out-of-step",
          "ranks out of step: the rank that recovers makes other collective calls than the rest, "
          "so a real run would hang, or add up gradients of different updates.",
          "make no collective call inside an attempt, and reduce the gradients once, after it."};
}

Cause rank_failed() {
  return {"oom-not-recovered", "a rank ends with an error after the fault.",
          "catch the out-of-memory error around both forward and backward, reset the DDP wrapper, "
          "and retry with smaller micro-batches."};
}

Cause keeps_state() {
  return {"oom-step-keeps-state",
          "the step began differently than in its first run, so the faults no longer fall where "
          "the sweep aims them.",
          "create the batcher, and seed any shuffle, inside the step."};
}

}  // namespace xray::detail::oom
