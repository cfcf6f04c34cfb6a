#include "ddp/serve.hpp"

#include <cstdio>
#include <future>
#include <iostream>

#include "ddp/gloo.hpp"
#include "ddp/rank_process.hpp"

namespace xray::detail {
namespace {

using Phase = RankState::Phase;

thread_local bool inside = false;

int failed_assertions() {
  return test_place == nullptr ? 0 : test_place().value_or(TestPlace{}).failures;
}

/// Reports each new collective call, so that the launcher can tell who waits for whom.
class Heartbeat {
 public:
  Heartbeat(Channel& launcher, const Rank& rank)
      : beating_(std::async(std::launch::async, [&, stop = stop_.get_future()] {
          int64_t reported = 0;
          while (stop.wait_for(std::chrono::milliseconds(20)) == std::future_status::timeout) {
            const int64_t calls = collective_calls(rank);
            if (std::exchange(reported, calls) != calls) {
              launcher.send(pack_state({Phase::running, calls}));
            }
          }
        })) {}
  ~Heartbeat() { stop_.set_value(); }

 private:
  std::promise<void> stop_;
  std::future<void> beating_;
};

}  // namespace

RankState attempt(const RankFunction& function, Rank& rank) {
  RankState state{Phase::threw};
  const int failed_before = failed_assertions();
  inside = true;
  try {
    state.detail = function(rank);
    if (failed_assertions() == failed_before) {
      state.phase = Phase::finished;
    } else {
      state.detail = "an assertion failed in the step.";
    }
  } catch (...) {
    state.detail = current_exception_text();
  }
  inside = false;
  state.calls = collective_calls(rank);
  return state;
}

bool in_step() { return inside; }

void serve(const Launch& launch, int world, const std::string& prefix,
           const RankFunction& function) {
  Inheritance& own = *inheritance();
  // What a rank prints just before a crash must not be lost in a buffer.
  std::cout << std::flush << std::unitbuf;
  std::fflush(stdout);
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  own.launcher.send(pack_state({Phase::running}));

  static std::optional<Rank> rank;
  rank.reset();
  RankState state{Phase::threw};
  try {
    // Longer than the launcher waits, since it knows better which rank is to blame.
    const double patience = 2 * (launch.startup + launch.ranks.timeout.count());
    rank.emplace(join_local_group(own.store, {prefix, own.index, world, patience}), own.index,
                 world, launch.ranks.split);
    const Heartbeat heartbeat(own.launcher, *rank);
    state = attempt(function, *rank);
  } catch (...) {
    state.detail = current_exception_text();
  }
  own.launcher.send(pack_state(state));
}

}  // namespace xray::detail
