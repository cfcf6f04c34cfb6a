#include "ddp/serve.hpp"

#include <cstdio>
#include <iostream>

#include "ddp/gloo.hpp"
#include "ddp/local_ranks.hpp"
#include "xray/ranks/exchange.hpp"

namespace xray::detail {
namespace {

using Phase = RankState::Phase;

thread_local bool inside = false;

int failed_assertions() {
  return test_place == nullptr ? 0 : test_place().value_or(TestPlace{}).failures;
}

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
  const LauncherLink& own = *launcher_link();
  // What a rank prints just before a crash must not be lost in a buffer.
  std::cout << std::flush << std::unitbuf;
  std::fflush(stdout);
  std::setvbuf(stdout, nullptr, _IONBF, 0);
  own.report({Phase::running});

  static std::optional<Rank> rank;
  rank.reset();
  RankState state{Phase::threw};
  try {
    const double timeout = launch.rules(world).outer_timeout();
    rank.emplace(join_local_group(own.store.path(), {prefix, own.index, world, timeout}), own.index,
                 world, launch.ranks.split);
    const CallReporter reporter([] { return collective_calls(*rank); },
                                [&](int64_t calls) { own.report({Phase::running, calls}); });
    state = attempt(function, *rank);
  } catch (...) {
    state.detail = current_exception_text();
  }
  own.report(state);
}

}  // namespace xray::detail
