#include "xray/ranks/rank_states.hpp"

#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

using Phase = RankState::Phase;
using Kind = RankFailure::Kind;

constexpr int kMaxLocalRanks = 64;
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

std::string lateness(Phase phase, double waited) {
  if (phase == Phase::starting) return text("did not reach the step within ", waited, " s.");
  if (phase == Phase::silent) {
    return "gave no answer: it crashed, was killed, is frozen or never made this call.";
  }
  return text("did not finish the step within ", waited,
              " s. If it is slow and not stuck, raise the timeout.");
}

/// One line for each range of ranks that are in the same state.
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

/// Of the ranks that match, the one that has made the fewest calls: the others wait for it.
template <class Matches>
std::optional<int> furthest_behind(const std::vector<RankState>& states, const Matches& matches) {
  std::optional<int> found;
  for (size_t r = 0; r < states.size(); ++r) {
    if (matches(states[r]) && (!found || states[r].calls < states[*found].calls)) found = r;
  }
  return found;
}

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

std::string pack_state(const RankState& state) {
  return pack(
      {std::to_string(static_cast<int>(state.phase)), std::to_string(state.calls), state.detail});
}

RankState unpack_state(std::string_view packed) {
  Fields fields = unpack(packed);
  return {static_cast<RankState::Phase>(std::stoi(fields.at(0))), std::stoll(fields.at(1)),
          std::move(fields.at(2))};
}

bool lost_a_peer(const RankState& state) {
  return state.phase == Phase::threw && state.detail.find("gloo/transport") != std::string::npos;
}

std::optional<Fields> results_of(const std::vector<RankState>& states, const RunRules& rules,
                                 std::optional<double> waited) {
  const auto in = [&](Phase phase) {
    return furthest_behind(states, [&](const RankState& state) { return state.phase == phase; });
  };
  const auto output_of = [&](int rank) {
    const std::string& output = states[rank].output;
    return output.empty() ? "" : text("\nThe end of rank ", rank, "'s output:\n", output);
  };
  const auto failure = [&](Kind kind, int rank, const std::string& what, int other = -1) {
    return RankFailure(text(rules.operation, ": rank ", rank, " of ", states.size(), " ", what,
                            overview(states), other < 0 ? "" : output_of(other), output_of(rank)),
                       kind, rank, states[rank].output);
  };

  if (const auto rank = in(Phase::died)) {
    const RankState& dead = states[*rank];
    // Gloo aborts the process that is sent more data than its own call expects.
    if (dead.output.find("gloo::EnforceNotMet") == std::string::npos) {
      throw failure(Kind::died, *rank, dead.detail);
    }
    throw failure(Kind::out_of_step, *rank,
                  text(dead.detail, " Its collective call did not match its peer's. ", kSameCalls));
  }
  const auto threw_first = furthest_behind(states, [](const RankState& state) {
    return state.phase == Phase::threw && !lost_a_peer(state);
  });
  if (threw_first)
    throw failure(Kind::threw, *threw_first, "threw: " + states[*threw_first].detail);

  // From here on, a rank that threw has only lost its peer, and the cause lies with another.
  const auto cut_off = in(Phase::threw);
  const auto done = in(Phase::finished);
  if (done && (rules.exact_calls || waited || cut_off)) {
    const auto ahead = furthest_behind(states, [&](const RankState& state) {
      return state.calls > states[*done].calls &&
             (rules.exact_calls || state.phase != Phase::finished);
    });
    if (ahead) {
      throw failure(Kind::out_of_step, *done,
                    text("finished after ", calls_of(states[*done]), ", but rank ", *ahead,
                         " had begun ", states[*ahead].calls, ". ", kSameCalls),
                    *ahead);
    }
  }
  for (const Phase phase : {Phase::starting, Phase::silent, Phase::stopped, Phase::running}) {
    const auto rank = in(phase);
    if (!rank) continue;
    if (!waited) return std::nullopt;
    throw failure(Kind::timed_out, *rank, lateness(phase, *waited));
  }
  if (cut_off) throw failure(Kind::threw, *cut_off, "threw: " + states[*cut_off].detail);
  Fields results(states.size());
  std::ranges::transform(states, results.begin(), &RankState::detail);
  return results;
}

}  // namespace xray::detail
