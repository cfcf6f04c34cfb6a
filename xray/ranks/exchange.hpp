// How ranks share their results, and find a failure, without a launcher between them. They use the
// job's key-value store, because a collective call could pair up with one that the step made.
#pragma once

#include <functional>
#include <future>

#include "xray/ranks/rank_states.hpp"

namespace xray::detail {

/// Neither function waits for a key. Both throw StoreLost if the store cannot be reached.
struct Store {
  std::function<void(const std::string& key, const std::string& value)> set;
  std::function<std::optional<std::string>(const std::string& key)> get;
};

struct StoreLost : std::runtime_error {
  using runtime_error::runtime_error;
};

/// Rank 0 hosts the store, so a store that does not answer is that rank's failure.
RankFailure store_failure(const RunRules& rules, std::string_view reason);

double steady_seconds();
void sleep_seconds(double seconds);

/// Keys that no earlier exchange has used, in this process or before a restart of the job.
std::string next_key_prefix(std::string_view language);

/// One rank's side. It works in rounds: every rank sets its state, and reads those of the others.
/// So all ranks must make the same calls, and `abandon` takes the place of `finish`.
struct RankExchange {
  Store store;
  std::string prefix;
  RunRules rules;
  int rank;
  /// The job may have more processes than `rules.world`. The extra ones only receive the results.
  int processes = rules.world;
  std::function<double()> now = steady_seconds;
  std::function<void(double)> sleep = sleep_seconds;
  int round = 0;

  /// Waits until every rank has reached the step, or throws RankFailure.
  void arrive();
  /// Every rank's result, or throws RankFailure. Before it throws it calls `disconnect`, which
  /// should free the ranks that wait for this one in a collective call.
  Fields finish(const RankState& own, const std::function<void()>& disconnect = {});
  /// Tells the others why this rank failed, and does not wait for their results.
  void abandon(const RankState& own);

  /// A round inside a step, which already has a deadline. It notices a rank that waits in a
  /// surplus collective call, if a CallReporter passes each rank's count to `set_calls`.
  Fields meet(const RankState& own);
  void set_calls(int64_t calls) const;

 private:
  Fields run_round(const RankState& own, RankState::Phase unheard, double allowed);
  Fields run_round_or_leave(const RankState& own, RankState::Phase unheard, double allowed,
                            const std::function<void()>& disconnect);
  void leave(double patience);
  std::string key(std::string_view topic, int of_rank) const;
};

/// While it lives, a thread reports each change in a rank's count of collective calls. The rank
/// itself cannot, since it may be waiting inside one.
class CallReporter {
 public:
  CallReporter(std::function<int64_t()> count, std::function<void(int64_t)> report);
  ~CallReporter() { stop_.set_value(); }

 private:
  std::promise<void> stop_;
  std::future<void> thread_;
};

}  // namespace xray::detail
