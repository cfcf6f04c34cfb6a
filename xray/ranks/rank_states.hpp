// What is known about the ranks of a run, and which of them is to blame when it goes wrong.
#pragma once

#include <algorithm>
#include <cstdint>

#include "token_xray/rank_failure.hpp"
#include "xray/ranks/packing.hpp"

namespace xray::detail {

inline constexpr double kDefaultTimeout = 60;
/// The least time that ranks get to load their libraries, however short the step's timeout is.
inline constexpr double kStartupSeconds = 60;
/// How long ranks without a launcher wait for each other to report a failure.
inline constexpr double kGraceSeconds = 3;
inline constexpr double kPollSeconds = 0.02;
/// How much of the end of a rank's output is kept.
inline constexpr size_t kOutputBytes = 4000;
/// Part of the message of every failure of the kind out_of_step.
inline constexpr std::string_view kSameCalls =
    "Every rank must make the same collective calls in the same order, even one that has no data.";

struct RankState {
  /// A silent rank has not reported, and has no launcher that could tell whether it still lives.
  enum class Phase { starting, running, finished, threw, died, stopped, silent };
  Phase phase = Phase::starting;
  /// The number of collective calls that the rank has begun.
  int64_t calls = 0;
  /// The result, the exception's text, or how the process ended.
  std::string detail;
  std::string output;
};

/// The output is left out.
std::string pack_state(const RankState& state);
RankState unpack_state(std::string_view packed);

/// Whether the rank threw only because a collective call lost its peer.
bool lost_a_peer(const RankState& state);

/// What a run is held to. Times are in seconds.
struct RunRules {
  std::string operation;
  int world;
  double timeout = kDefaultTimeout;
  double startup = kStartupSeconds;
  /// Whether `calls` leaves out sends and receives, which ranks need not make equally often.
  bool exact_calls = true;

  double time_to_start() const { return std::max(timeout, startup); }
  /// For timeouts that must not fire before the Supervisor's, which knows which rank to blame.
  double outer_timeout() const { return 2 * (time_to_start() + timeout); }
};

void require_world(std::string_view operation, int64_t world);
void require_timeout(std::string_view operation, double seconds);

/// Each rank's result once all have finished, and nothing until then. Throws RankFailure as soon as
/// the states show one. `waited` is set once the time is up, to the seconds that the ranks had.
std::optional<Fields> results_of(const std::vector<RankState>& states, const RunRules& rules,
                                 std::optional<double> waited);

}  // namespace xray::detail
