#include "xray/ranks/supervisor.hpp"

#include <algorithm>
#include <cstring>

#include "xray/support/require.hpp"

namespace xray::detail {

using Phase = RankState::Phase;

Supervisor::Supervisor(RunRules rules, double now)
    : rules_(std::move(rules)), states_(rules_.world), stopped_(rules_.world), since_(now) {}

void Supervisor::reported(int rank, std::string_view packed) {
  RankState state = unpack_state(packed);
  state.output = std::move(states_.at(rank).output);
  states_[rank] = std::move(state);
}

void Supervisor::printed(int rank, std::string_view output) {
  std::string& kept = states_.at(rank).output.append(output);
  kept.erase(0, kept.size() - std::min(kept.size(), kOutputBytes));
}

void Supervisor::ended(int rank, int code, std::string_view hint) {
  RankState& state = states_.at(rank);
  if (state.phase != Phase::starting && state.phase != Phase::running) return;
  state.detail = code < 0 ? text("was ended by signal ", -code, " (", strsignal(-code), ")")
                          : text("exited with status ", code);
  state.detail += state.phase == Phase::running ? " during the step."
                                                : text(" before it reached the step.", hint);
  state.phase = Phase::died;
}

std::optional<Fields> Supervisor::results(double now) {
  if (!all_started_ && std::ranges::count(states_, Phase::starting, &RankState::phase) == 0) {
    all_started_ = true;
    since_ = now;
  }
  const double allowed = all_started_ ? rules_.timeout : rules_.time_to_start();
  if (now - since_ <= allowed) return results_of(states_, rules_, std::nullopt);
  for (size_t r = 0; r < states_.size(); ++r) {
    if (stopped_[r] && states_[r].phase == Phase::running) states_[r].phase = Phase::stopped;
  }
  return results_of(states_, rules_, allowed);
}

}  // namespace xray::detail
