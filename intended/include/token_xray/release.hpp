// Which release of TRL or verl an objective follows.
//
// A `version` is text such as "1.9.2", and an empty one is the newest known release. An unknown
// release gets the formulas of the nearest known one below it, or of the oldest. A step that fits
// those passes with a note. One that does not has no reading, since that release may have changed
// the loss.
#pragma once

#include <string>
#include <vector>

namespace xray::intended {

struct TrlVersion {
  static constexpr const char* v1_9 = "1.9.0";
  static constexpr const char* v1_20 = "1.20.0";
};

/// Where an objective's formulas come from. The presets fill it in.
struct Source {
  std::string library{};
  /// The known release whose formulas are used.
  std::string version{};
  /// The release that was asked for, if it is not a known one.
  std::string unknown_version{};
  /// What this release does with these settings that a user may not expect. Reports carry them.
  std::vector<std::string> notes{};
};

}  // namespace xray::intended
