// Judges clipping. The probe's gradient is so small that clipping rarely acts on it. So a step that
// touches its gradient is run a second time, with a gradient so large that clipping does act.
// Whatever factor differs between the two runs is clipping, however the step has written it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "xray/updates/update_record.hpp"

namespace xray::detail {

/// How a run of the step differs from the first one. The default is the first.
struct Amplification {
  /// ProbeSettings::shrink.
  std::optional<double> shrink{};
  /// A factor that the front end applies to each gradient of the embedding and the head, in a hook.
  /// It serves float16, in whose backward pass a large gradient would overflow.
  double gain = 1;
  /// Whether a probe whose values are planted for a half type is held and run in float32.
  bool in_float32 = false;
};

/// How to run the step again, or nothing if that is needless.
std::optional<Amplification> second_run(const std::vector<Reading>& first);

/// The first run's readings with what the second run shows: misplaced clipping is a finding, and
/// clipping that acted in the first run is undone. `error` is what the second run threw, if it did.
std::vector<Reading> judge_clipping(std::vector<Reading> first, const std::vector<Reading>& second,
                                    const std::string& error = "");

/// The readings of a result that the functions above take, and that result with other readings.
std::vector<Reading> readings_of(const Report& report);
std::vector<Reading> readings_of(const Update& update);
std::vector<Reading> readings_of(const Epoch& epoch);
Report with_readings(const Report& report, const std::vector<Reading>& readings);
Update with_readings(const Update& update, const std::vector<Reading>& readings);
Epoch with_readings(const Epoch& epoch, const std::vector<Reading>& readings);

}  // namespace xray::detail
