#include "xray/ranks/rank_states.hpp"

#include <algorithm>
#include <cstring>

#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

using Phase = RankState::Phase;
using Kind = RankFailure::Kind;

constexpr double kMaxTimeout = 1e6;

std::string calls_of(const RankState& state) {
  return text(state.calls, " collective call", state.calls == 1 ? "" : "s");
}

std::string summary(const RankState& state) {
  switch (state.phase) {
    case Phase::starting:
      return "had not reached the step";
    case Phase::running:
      return "still running, with " + calls_of(state) + " begun";
    case Phase::finished:
      return "finished after " + calls_of(state);
    case Phase::threw:
      return (lost_a_peer(state) ? "lost a peer after " : "threw after ") + calls_of(state);
    case Phase::died:
      return "ended";
    case Phase::stopped:
      return "stopped by a signal";
    case Phase::silent:
      break;
  }
  return "no answer";
}

/// One line for each run of ranks in the same state.
std::string overview(const std::vector<RankState>& states) {
  std::string lines;
  for (size_t first = 0, last = 0; first < states.size(); first = ++last) {
    const std::string words = summary(states[first]);
    while (last + 1 < states.size() && summary(states[last + 1]) == words) ++last;
    lines += first == last ? text("\n  rank ", first) : text("\n  ranks ", first, " to ", last);
    lines += ": " + words;
  }
  return lines;
}

class Inquiry {
 public:
  Inquiry(const std::vector<RankState>& states, const Watch& watch)
      : states_(states), watch_(watch) {}

  /// Of the ranks that match, the one that has made the fewest calls: the others wait for it.
  template <class Matches>
  std::optional<int> hindmost(const Matches& matches) const {
    std::optional<int> found;
    for (size_t r = 0; r < states_.size(); ++r) {
      if (matches(states_[r]) && (!found || states_[r].calls < states_[*found].calls)) found = r;
    }
    return found;
  }

  std::optional<int> in(Phase phase) const {
    return hindmost([&](const RankState& state) { return state.phase == phase; });
  }

  RankFailure failure(Kind kind, int rank, const std::string& what,
                      std::optional<int> other = {}) const {
    return {text(watch_.operation, ": rank ", rank, " of ", states_.size(), " ", what,
                 overview(states_), other ? output_of(*other) : "", output_of(rank)),
            kind, rank, states_[rank].output};
  }

 private:
  std::string output_of(int rank) const {
    const std::string& output = states_[rank].output;
    return output.empty() ? "" : text("\nThe end of rank ", rank, "'s output:\n", output);
  }

  const std::vector<RankState>& states_;
  const Watch& watch_;
};

constexpr std::string_view kSameCalls =
    "Every rank must make the same collective calls in the same order, even one that has no data.";

}  // namespace

void require_world(std::string_view operation, int64_t world) {
  require(world >= 1 && world <= kMaxLocalRanks, operation, ": the world size must be from 1 to ",
          kMaxLocalRanks, ", but is ", world, ".",
          world < 1 ? "" : " For more ranks, start the program with torchrun.");
}

void require_timeout(std::string_view operation, double seconds) {
  require(seconds > 0 && seconds <= kMaxTimeout, operation,
          ": the timeout must be above 0 and at most a million seconds, but is ", seconds, ".");
}

std::string how_it_ended(int code, bool reached_step) {
  return (code < 0 ? text("was ended by signal ", -code, " (", strsignal(-code), ")")
                   : text("exited with status ", code)) +
         (reached_step ? " during the step." : " before it reached the step.");
}

bool lost_a_peer(const RankState& state) {
  return state.phase == Phase::threw && state.detail.find("gloo/transport") != std::string::npos;
}

std::optional<RankFailure> blame(const std::vector<RankState>& states, const Watch& watch) {
  const Inquiry inquiry(states, watch);
  if (const auto rank = inquiry.in(Phase::died)) {
    // Gloo aborts the process that is sent more data than its own call expects.
    const bool mismatch = states[*rank].output.find("gloo::EnforceNotMet") != std::string::npos;
    return inquiry.failure(
        mismatch ? Kind::out_of_step : Kind::died, *rank,
        states[*rank].detail +
            (mismatch ? text(" Its collective call did not match its peer's. ", kSameCalls) : ""));
  }

  const auto threw = [&](int rank) {
    return inquiry.failure(Kind::threw, rank, "threw: " + states[rank].detail);
  };
  if (const auto rank = inquiry.hindmost([](const RankState& state) {
        return state.phase == Phase::threw && !lost_a_peer(state);
      })) {
    return threw(*rank);
  }

  const bool at_rest = std::ranges::all_of(states, [](const RankState& state) {
    return state.phase == Phase::finished || state.phase == Phase::threw;
  });
  const auto cut_off = inquiry.in(Phase::threw);
  const auto done = inquiry.in(Phase::finished);
  if (done && (watch.exact_calls || watch.waited || cut_off)) {
    const auto ahead = inquiry.hindmost([&](const RankState& state) {
      return state.calls > states[*done].calls &&
             (watch.exact_calls || state.phase != Phase::finished);
    });
    if (ahead) {
      return inquiry.failure(Kind::out_of_step, *done,
                             text("finished after ", calls_of(states[*done]), ", but rank ", *ahead,
                                  " had begun ", states[*ahead].calls, ". ", kSameCalls),
                             ahead);
    }
  }
  if (at_rest) return cut_off ? std::optional(threw(*cut_off)) : std::nullopt;
  if (!watch.waited) return std::nullopt;

  if (const auto rank = inquiry.in(Phase::starting)) {
    return inquiry.failure(Kind::timed_out, *rank,
                           text("did not reach the step within ", *watch.waited, " s."));
  }
  if (const auto rank = inquiry.in(Phase::silent)) {
    return inquiry.failure(
        Kind::timed_out, *rank,
        "gave no answer: it crashed, was killed, is frozen or never made this call.");
  }
  const auto stopped = inquiry.in(Phase::stopped);
  return inquiry.failure(Kind::timed_out, stopped ? *stopped : *inquiry.in(Phase::running),
                         text("did not finish the step within ", *watch.waited,
                              " s. If it is slow and not stuck, raise the timeout."));
}

}  // namespace xray::detail
