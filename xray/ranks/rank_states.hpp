// What a launcher knows about its ranks, and which of them is to blame when a run goes wrong.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "token_xray/rank_failure.hpp"

namespace xray::detail {

inline constexpr int kMaxLocalRanks = 64;
inline constexpr double kDefaultTimeout = 60;
/// The least time that ranks get to load their libraries, however short the step's timeout is.
inline constexpr double kStartupSeconds = 60;
/// How long ranks that nobody supervises wait for each other's account of a failure.
inline constexpr double kGraceSeconds = 3;
/// How much of a rank's output is kept.
inline constexpr size_t kOutputBytes = 4000;

struct RankState {
  /// A silent rank is one on which there is no news, because nobody supervises it.
  enum class Phase { starting, running, finished, threw, died, stopped, silent };
  Phase phase = Phase::starting;
  /// Collective calls begun.
  int64_t calls = 0;
  /// The result, the exception's text, or the words of how_it_ended.
  std::string detail;
  std::string output;
};

struct Watch {
  std::string operation;
  /// Set once the time is up: how many seconds the ranks had.
  std::optional<double> waited;
  /// Whether `calls` leaves out sends and receives, which ranks need not make equally often.
  bool exact_calls = true;
};

void require_world(std::string_view operation, int64_t world);
void require_timeout(std::string_view operation, double seconds);

/// `code` is an exit status, or minus the number of a signal.
std::string how_it_ended(int code, bool reached_step);

/// Whether the rank threw only because a collective lost its peer.
bool lost_a_peer(const RankState& state);

/// The failure, as soon as the states show one. Nothing while the run is sound or may yet be.
std::optional<RankFailure> blame(const std::vector<RankState>& states, const Watch& watch);

}  // namespace xray::detail
