// The verdict on all updates of a loop: how often each sequence is trained, and with what weight.
#include <algorithm>
#include <cmath>

#include "xray/report/reading_causes.hpp"
#include "xray/report/select_sequences.hpp"
#include "xray/report/weight_table.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"
#include "xray/updates/update_causes.hpp"
#include "xray/updates/update_text.hpp"
#include "xray/verdict/comparison.hpp"
#include "xray/verdict/message.hpp"

namespace xray::detail {
namespace {

std::string named(const std::vector<int>& sequences) {
  return (sequences.size() == 1 ? "sequence " : "sequences ") + listed(sequences);
}

std::string how_often(int times) { return times == 1 ? "once" : text(times, " times"); }

/// The sum of all updates, each scaled so that a token mean adds 1 to w · N.
Reading total_of(const EpochRecord& epoch) {
  Reading total = epoch.blank;
  for (const Update& update : epoch.updates) {
    const Reading& applied = update.record().applied;
    if (applied.no_reading) return without_reading(total, *applied.no_reading);
    const double share = applied.total_targets() / total.total_targets();
    for (size_t row = 0; row < applied.weights.size(); ++row) {
      const int i = update.sequences()[row];
      for (size_t t = 0; t < applied.weights[row].size(); ++t) {
        total.weights[i][t] += share * applied.weights[row][t];
      }
      total.rounding[i] += share * applied.rounding[row];
    }
    total.min_cos = std::min(total.min_cos, applied.min_cos);
    total.precision = std::max(total.precision, applied.precision);
    total.tolerance = std::max(total.tolerance, applied.tolerance);
  }
  return epoch.no_reading ? without_reading(total, *epoch.no_reading) : total;
}

void name_missing(const EpochRecord& epoch, const std::vector<int>& missing,
                  const std::vector<int>& times, int epochs, UpdateVerdict& verdict) {
  const bool never = std::ranges::all_of(missing, [&](int i) { return times[i] == 0; });
  const auto shortfall = [&](const std::vector<int>& some) {
    return text(named(some), some.size() == 1 ? " was " : " were ",
                never ? "never trained" : text("trained fewer than ", epochs, " times"));
  };
  const std::vector<int> others = without(missing, epoch.leftover);
  if (others.size() < missing.size()) {
    verdict.enters = Stage::update;
    verdict.causes.push_back(
        {"leftover-microbatches",
         shortfall(missing) + ": the last micro-batches ran backward, but no update followed.",
         "step the optimizer at the end of each epoch too, when the last window is short."});
    return;
  }
  std::vector<int> ran;
  bool handed = false;
  for (const Update& update : epoch.updates) {
    const UpdateRecord& record = update.record();
    const std::vector<int> lost = record.among_all(
        without(weighted_sequences(record.backward), weighted_sequences(record.applied)));
    handed |= !lost.empty() && record.handed &&
              weighted_sequences(*record.handed) == weighted_sequences(record.applied);
    ran = either(ran, lost);
  }
  if (without(missing, ran).empty()) {
    verdict.enters = handed ? Stage::gradient : Stage::update;
    verdict.causes.push_back(
        {"discarded-gradient", shortfall(missing) + ": their gradient reached no update.",
         "clear the gradient only after an update, and let that update use all of it."});
    return;
  }
  verdict.enters = Stage::gradient;
  verdict.causes.push_back({"dropped-sequences", shortfall(missing) + ".",
                            "train the last, short batch too, and check any sampler's drop_last "
                            "and any resumed position."});
}

UpdateVerdict judge_coverage(const Epoch& epoch, int epochs) {
  require(epochs >= 1, "check_trained_once: epochs must be at least 1, but is ", epochs,
          ". It counts the loop's passes over the sequences.");
  const EpochRecord& record = epoch.record();
  UpdateVerdict verdict;
  if (record.no_reading) verdict.causes = {*record.no_reading};
  for (size_t u = 0; u < record.updates.size() && verdict.causes.empty(); ++u) {
    if (auto why = record.updates[u].record().applied.no_reading) {
      why->text = text("in update ", u, ", ", why->text);
      verdict.causes = {*why};
    }
  }
  if (!verdict.causes.empty()) return verdict;

  const std::vector<int> times = epoch.times_trained();
  std::vector<int> missing, repeated;
  for (int i = 0; i < std::ssize(times); ++i) {
    if (record.blank.targets[i] > 0 && times[i] < epochs) missing.push_back(i);
    if (times[i] > epochs) repeated.push_back(i);
  }
  if (!missing.empty()) name_missing(record, missing, times, epochs, verdict);
  if (missing.empty() && record.unapplied) {
    verdict.enters = Stage::update;
    verdict.causes.push_back(reading_cause::gradient_never_applied());
  }
  if (!repeated.empty()) {
    if (missing.empty()) verdict.enters = Stage::gradient;
    verdict.causes.push_back(
        {"repeated-sequences",
         text(named(repeated), repeated.size() == 1 ? " was" : " were", " trained more than ",
              how_often(epochs), "."),
         "mask the copies that a sampler adds, sample without replacement, and clear the gradient "
         "after each update. If the loop runs several epochs, give their number."});
  }
  verdict.outcome = verdict.causes.empty() ? Outcome::pass : Outcome::fail;
  return verdict;
}

/// Faults that make one update too small, and that only the other updates explain.
std::optional<Cause> too_small(const Epoch& epoch, const UpdateRecord& record,
                               const Verdict& verdict) {
  if (!(verdict.scale < 1) || record.applied.shape_only) return std::nullopt;
  const Comparison comparison(record.applied, verdict.tolerance);
  const Weights mean = intended::token_mean(record.applied.targets);
  if (!comparison.against(mean, verdict.scale).fits) return std::nullopt;
  const auto hooked = [](const Update& update) {
    return update.record().in_backward && update.record().backward_passes == 1;
  };
  if (epoch.updates().size() > 1 && std::ranges::all_of(epoch.updates(), hooked)) {
    return update_cause::optimizer_in_backward(epoch.updates().size());
  }
  int window = 0;
  for (const Update& update : epoch.updates()) {
    window = std::max(window, update.record().backward_passes);
  }
  const double share = static_cast<double>(record.backward_passes) / window;
  if (!comparison.against(mean, share).fits) return std::nullopt;
  return update_cause::short_window(record.backward_passes, window);
}

std::string closing(const UpdateVerdict& verdict) {
  std::string lines = cause_lines(verdict.causes);
  for (const std::string& spot : verdict.blind_spots) lines += "Blind to: " + spot + "\n";
  if (verdict.enters != Stage::none) lines += text("Enters: at the ", verdict.enters, ".\n");
  return lines;
}

Checked finished(const Epoch& epoch, int epochs, UpdateVerdict verdict, const std::string& expected,
                 const std::string& actual, const std::string& evidence) {
  verdict.message =
      text("Expected: ", expected,
           "\n  Actual: ", verdict.outcome == Outcome::no_reading ? "no reading" : actual, "\n",
           verdict.passed() || epoch.updates().empty() ? "" : "\n" + epoch.table(), evidence,
           closing(verdict));
  verdict.message.pop_back();
  const Report total = make_report(total_of(epoch.record()));
  return {
      std::move(verdict), total, {times(intended::token_mean(total.targets()), epochs), expected}};
}

std::string coverage_of(const Epoch& epoch, int epochs) {
  const std::vector<int> times = epoch.times_trained();
  const auto& targets = epoch.record().blank.targets;
  return text(std::ranges::count(times, epochs), " of ",
              targets.size() - std::ranges::count(targets, 0), " sequences are trained ",
              how_often(epochs), ", in ", counted(epoch.updates().size(), "update"));
}

}  // namespace

Checked checked_coverage(const Epoch& epoch, int epochs) {
  return finished(epoch, epochs, judge_coverage(epoch, epochs),
                  "every sequence is trained exactly " + how_often(epochs),
                  coverage_of(epoch, epochs), "");
}

Checked checked_epoch(const Epoch& epoch, int epochs, std::optional<double> tolerance) {
  const UpdateVerdict coverage = judge_coverage(epoch, epochs);
  UpdateVerdict verdict = coverage;
  std::vector<int> wrong;
  std::string evidence;
  for (int u = 0; u < std::ssize(epoch.updates()) && !epoch.record().no_reading; ++u) {
    const Update& update = epoch.updates()[u];
    const Checked checked = checked_update(update, std::nullopt, tolerance);
    UpdateVerdict own = checked.verdict;
    verdict.tolerance = std::max(verdict.tolerance, own.tolerance);
    verdict.max_deviation = std::max(verdict.max_deviation, own.max_deviation);
    // A fault that one update shows is no blind spot of the epoch.
    for (const auto list : {&Verdict::blind_spots, &Verdict::hidden_by_lengths}) {
      if (u == 0) verdict.*list = own.*list;
      std::erase_if(verdict.*list,
                    [&](const std::string& spot) { return !std::ranges::count(own.*list, spot); });
    }
    if (own.outcome == Outcome::no_reading && verdict.passed()) {
      verdict.outcome = own.outcome;
      verdict.causes = own.causes;
    }
    if (own.outcome != Outcome::fail) continue;
    wrong.push_back(u);
    if (wrong.size() > 1) continue;
    if (const auto cause = too_small(epoch, update.record(), own)) {
      own.causes = {*cause};
      if (update.record().in_backward) own.enters = Stage::update;
    }
    evidence = text("\nUpdate ", u, ", whose rows are ", named(update.sequences()), ":\n",
                    weight_table(checked.report.reading(), checked.intended.weights));
    if (checked.report.reading().no_reading) evidence.clear();
    // A wrong update explains the counts better than they explain themselves.
    verdict.outcome = Outcome::fail;
    verdict.causes = own.causes;
    verdict.enters = own.enters;
    verdict.scale = own.scale;
    for (const Cause& cause : coverage.causes) {
      if (cause.id == "leftover-microbatches") verdict.causes.push_back(cause);
    }
  }
  if (!verdict.passed()) verdict.blind_spots = verdict.hidden_by_lengths = {};
  const std::string weights = wrong.empty()
                                  ? "each is a token mean"
                                  : text(wrong.size() == 1 ? "update " : "updates ", listed(wrong),
                                         wrong.size() == 1 ? " is" : " are", " no token mean");
  return finished(epoch, epochs, verdict,
                  text("every sequence is trained exactly ", how_often(epochs),
                       ", and every update is a token mean over its own sequences"),
                  coverage_of(epoch, epochs) + (epoch.updates().empty() ? "" : "; " + weights),
                  evidence);
}

}  // namespace xray::detail

namespace xray {

UpdateVerdict check_trained_once(const Epoch& epoch, int epochs) {
  return detail::checked_coverage(epoch, epochs).verdict;
}

UpdateVerdict check_epoch(const Epoch& epoch, int epochs, std::optional<double> tolerance) {
  return detail::checked_epoch(epoch, epochs, tolerance).verdict;
}

}  // namespace xray
