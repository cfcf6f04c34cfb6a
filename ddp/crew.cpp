#include "ddp/crew.hpp"

#include <poll.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>

namespace xray::detail {
namespace {

using Phase = RankState::Phase;
using Clock = std::chrono::steady_clock;

constexpr int kPollMilliseconds = 20;

/// Brings the state up to date, and lists the descriptors on which more may come.
void listen(RankProcess& rank, RankState& state, std::vector<pollfd>& waiting) {
  // Asked first, so that all which the rank wrote before it ended is read below.
  const std::optional<int> ended = rank.ended();
  Channel& channel = rank.channel();
  if (channel.pump()) {
    waiting.push_back({channel.socket().get(),
                       static_cast<short>(POLLIN | (channel.sending() ? POLLOUT : 0)), 0});
  }
  while (const auto message = channel.take()) {
    RankState news = unpack_state(*message);
    news.output = std::move(state.output);
    state = std::move(news);
  }
  if (read_available(rank.output(), state.output)) {
    waiting.push_back({rank.output().get(), POLLIN, 0});
  }
  state.output.erase(0, state.output.size() - std::min(state.output.size(), kOutputBytes));

  if (ended && (state.phase == Phase::starting || state.phase == Phase::running)) {
    state.detail = how_it_ended(*ended, state.phase == Phase::running);
    if (state.phase == Phase::starting) {
      state.detail +=
          " A rank is this program started again, so the code before the call must take the same "
          "path each time.";
    }
    state.phase = Phase::died;
  }
}

}  // namespace

Crew::Crew() : store_(memfd_create("token-xray-store", MFD_CLOEXEC), "memfd_create") {}

std::vector<std::string> Crew::run(const Order& order) {
  try {
    while (ranks_.size() < order.world) {
      ranks_.push_back(std::make_unique<RankProcess>(ranks_.size(), store_, order.arguments));
    }
    for (int r = 0; r < order.world; ++r) ranks_[r]->channel().post(order.job);
    std::vector<std::string> results;
    for (RankState& state : supervise(order)) results.push_back(std::move(state.detail));
    return results;
  } catch (...) {
    dismiss();
    throw;
  }
}

std::vector<RankState> Crew::supervise(const Order& order) {
  std::vector<RankState> states(order.world);
  const auto count = [&](Phase phase) {
    return std::ranges::count(states, phase, &RankState::phase);
  };
  bool started = false;
  for (Clock::time_point since = Clock::now();;) {
    std::vector<pollfd> waiting;
    for (int r = 0; r < order.world; ++r) listen(*ranks_[r], states[r], waiting);
    if (!started && count(Phase::starting) == 0) {
      started = true;
      since = Clock::now();
    }

    Watch watch{order.operation};
    const double allowed = started ? order.timeout : order.startup;
    if (std::chrono::duration<double>(Clock::now() - since).count() > allowed) {
      watch.waited = allowed;
      for (int r = 0; r < order.world; ++r) {
        if (states[r].phase == Phase::running && ranks_[r]->stopped()) {
          states[r].phase = Phase::stopped;
        }
      }
    }
    if (const auto failure = blame(states, watch)) throw RankFailure(*failure);
    if (count(Phase::finished) == order.world) return states;
    poll(waiting.data(), waiting.size(), kPollMilliseconds);
  }
}

void Crew::dismiss() {
  for (const auto& rank : ranks_) rank->kill();
  ranks_.clear();
}

}  // namespace xray::detail
