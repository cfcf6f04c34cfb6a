#include "xray/trial/coverage.hpp"

#include <algorithm>

#include "xray/report/select_sequences.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {

std::vector<Reading> judge_coverage(std::vector<Reading> updates) {
  if (updates.size() < 2 || std::ranges::any_of(updates, [](const Reading& update) {
        return update.no_reading || !update.findings.empty();
      })) {
    return updates;
  }
  const std::vector<int>& targets = updates[0].targets;
  std::vector<int> times(targets.size());
  for (const Reading& update : updates) {
    for (const int i : weighted_sequences(update)) ++times[i];
  }
  // A loop may run several epochs. Their number is what the least trained sequence shows.
  int epochs = INT32_MAX;
  for (const int count : times) epochs = count > 0 ? std::min(epochs, count) : epochs;
  std::vector<int> dropped;
  std::vector<int> repeated;
  for (int i = 0; i < std::ssize(times); ++i) {
    if (targets[i] > 0 && times[i] == 0) dropped.push_back(i);
    if (times[i] > epochs) repeated.push_back(i);
  }
  const auto named = [](const std::vector<int>& some) {
    return some.size() == 1 ? text("sequence ", some[0], " is")
                            : "sequences " + listed(some) + " are";
  };
  std::vector<Cause>& findings = updates.back().findings;
  if (!dropped.empty()) {
    findings.push_back({"dropped-sequences", named(dropped) + " in no update of the loop.",
                        "train the last, short window too, and check any sampler's drop_last."});
  }
  if (!repeated.empty()) {
    findings.push_back({"repeated-sequences", named(repeated) + " in more updates than the others.",
                        "sample without replacement, and mask the copies that a sampler adds."});
  }
  return updates;
}

}  // namespace xray::detail
