// The settings and the result of an out-of-memory sweep.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string>
#include <vector>

#include "token_xray/verdict.hpp"

namespace xray {

struct OomOptions {
  /// The weights that the step must give, with or without a fault. Default: the token mean.
  std::optional<Objective> intended{};
  /// Fails allocation 1, then 1 + stride, and so on.
  int64_t stride = 1;
  /// Also runs the step under falling byte caps, until it gives up.
  bool byte_caps = true;
  /// More faults than this in one run, beyond two for each sequence, are a retry that never ends.
  int64_t max_retries = 100;
};

/// One way to make memory run out.
struct OomFault {
  enum class Kind { none, allocation, byte_cap, optimizer_step };
  Kind kind = Kind::none;
  /// Which allocation fails, from 1, or the bytes that may be live.
  int64_t value = 0;
  int rank = 0;
  /// Such as "allocation 41 of 77 fails, in the backward pass of micro-batch 1".
  std::string description{};
};

struct OomReport {
  Outcome outcome = Outcome::no_reading;
  /// Empty on a pass; otherwise the main cause comes first.
  std::vector<Cause> causes;
  /// The first fault that the step did not survive. Its kind is `none` if the step is wrong as it
  /// is.
  std::optional<OomFault> first_break;
  /// The weights of the last run that reached its end.
  std::optional<Report> report;
  /// What those weights were held against.
  std::optional<Objective> intended;
  /// The runs that ended with the intended weights, and those that threw at a single sequence.
  int recovered = 0;
  int gave_up = 0;
  std::vector<std::string> blind_spots;
  /// All of the above, for people.
  std::string message;

  bool passed() const { return outcome == Outcome::pass; }
};

/// One line: the outcome and the number of runs.
std::ostream& operator<<(std::ostream& out, const OomReport& report);

}  // namespace xray
