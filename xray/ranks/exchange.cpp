#include "xray/ranks/exchange.hpp"

#include <atomic>
#include <cstdlib>
#include <limits>
#include <thread>
#include <utility>

#include "xray/support/require.hpp"

namespace xray::detail {

using Phase = RankState::Phase;
using Seconds = std::chrono::duration<double>;

RankFailure store_failure(const RunRules& rules, std::string_view reason) {
  return {text(rules.operation, ": rank 0 of ", rules.world,
               " gave no answer, and its store cannot be reached: ", reason),
          RankFailure::Kind::died, 0, ""};
}

double steady_seconds() {
  return Seconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_seconds(double seconds) { std::this_thread::sleep_for(Seconds(seconds)); }

std::string next_key_prefix(std::string_view language) {
  static std::atomic<int> exchanges = 0;
  const char* restarts = std::getenv("TORCHELASTIC_RESTART_COUNT");
  return text("token-xray/", language, "/", restarts == nullptr ? "" : restarts, "/", ++exchanges);
}

void RankExchange::arrive() {
  run_round_or_leave({Phase::finished}, Phase::starting, rules.time_to_start(), {});
}

Fields RankExchange::finish(const RankState& own, const std::function<void()>& disconnect) {
  // A rank that is stuck in a collective call comes out of it at the timeout, and then says so.
  const double allowed = rules.timeout + kGraceSeconds;
  Fields results = run_round_or_leave(own, Phase::silent, allowed, disconnect);
  leave(allowed);
  return results;
}

void RankExchange::abandon(const RankState& own) {
  try {
    store.set(key(text(++round), rank), pack_state(own));
  } catch (const StoreLost&) {
    return;
  }
  leave(kGraceSeconds);
}

Fields RankExchange::meet(const RankState& own) {
  return run_round(own, Phase::running, std::numeric_limits<double>::infinity());
}

void RankExchange::set_calls(int64_t calls) const { store.set(key("calls", rank), text(calls)); }

/// A rank that has not set its state counts as being in the phase `unheard`.
Fields RankExchange::run_round(const RankState& own, Phase unheard, double allowed) {
  const std::string topic = text(++round);
  store.set(key(topic, rank), pack_state(own));
  std::vector<RankState> states(rules.world, RankState{unheard});
  double deadline = now() + allowed;
  bool peer_lost = false;
  // Most rounds end at once, so the first pauses are short.
  for (double pause = 0.001;; pause = std::min(1.25 * pause, kPollSeconds)) {
    const double time = now();
    for (int r = 0; r < rules.world; ++r) {
      if (states[r].phase != unheard) continue;
      // The count is read first: once a rank has set its state, it may count for the next round.
      if (unheard == Phase::running) {
        states[r].calls = std::stoll(store.get(key("calls", r)).value_or("0"));
      }
      if (const auto packed = store.get(key(topic, r))) states[r] = unpack_state(*packed);
      // The rank that caused the loss gets a short time to say what happened.
      if (lost_a_peer(states[r]) && !std::exchange(peer_lost, true))
        deadline = time + kGraceSeconds;
    }
    const auto waited = time > deadline ? std::optional(allowed) : std::nullopt;
    if (auto results = results_of(states, rules, waited)) return std::move(*results);
    sleep(pause);
  }
}

Fields RankExchange::run_round_or_leave(const RankState& own, Phase unheard, double allowed,
                                        const std::function<void()>& disconnect) {
  try {
    return run_round(own, unheard, allowed);
  } catch (const StoreLost& error) {
    throw store_failure(rules, error.what());
  } catch (const RankFailure&) {
    if (disconnect) disconnect();
    leave(kGraceSeconds);
    throw;
  }
}

/// The store may end with rank 0, so that rank waits until the others have read it.
void RankExchange::leave(double patience) {
  const std::string topic = text(round, "/left");
  const double deadline = now() + patience;
  try {
    store.set(key(topic, rank), "yes");
    for (int r = 1; rank == 0 && r < processes; ++r) {
      while (!store.get(key(topic, r)) && now() < deadline) sleep(kPollSeconds);
    }
  } catch (const StoreLost&) {
    return;  // This rank already has its outcome.
  }
}

std::string RankExchange::key(std::string_view topic, int of_rank) const {
  return text(prefix, "/", topic, "/", of_rank);
}

CallReporter::CallReporter(std::function<int64_t()> count, std::function<void(int64_t)> report)
    : thread_(std::async(std::launch::async, [count = std::move(count), report = std::move(report),
                                              stop = stop_.get_future()] {
        int64_t reported = 0;
        while (stop.wait_for(Seconds(kPollSeconds)) == std::future_status::timeout) {
          const int64_t calls = count();
          if (std::exchange(reported, calls) != calls) report(calls);
        }
      })) {}

}  // namespace xray::detail
