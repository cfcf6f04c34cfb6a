// Running a function on several ranks.
//
// A closure cannot be sent to another process, so each rank runs the program again until it comes
// to the same call. The calls before that one return what they returned in the launcher.
#pragma once

#include <functional>
#include <source_location>

#include "token_xray/ranks.hpp"
#include "xray/ranks/rank_states.hpp"

namespace xray::detail {

struct Launch {
  std::string operation;
  Ranks ranks{};
  /// With the place, this is how a rank recognises the call: put in what you know of its arguments.
  std::string identity{};
  std::source_location place = std::source_location::current();
  /// Ranks have this long to reach the call, or the timeout if that is longer.
  double startup = kStartupSeconds;

  RunRules rules(int world) const { return {operation, world, ranks.timeout.count(), startup}; }
};

using RankFunction = std::function<std::string(Rank&)>;

/// Each rank's result. Throws std::invalid_argument before any process starts, or RankFailure.
/// Under torchrun, the processes that it started are the ranks and each gets all results.
std::vector<std::string> run_on_ranks(const Launch& launch, const RankFunction& function);

/// The collective calls that this rank has begun.
int64_t collective_calls(const Rank& rank);

/// While one lives, this thread's launches use processes that are kept for later ones.
/// `rerun(name)` must make the same launches again: in such a process the constructor does so on
/// request, and never returns.
class SharedRanks {
 public:
  SharedRanks(const std::string& name, const std::function<void(const std::string&)>& rerun);
  SharedRanks(const SharedRanks&) = delete;
  SharedRanks& operator=(const SharedRanks&) = delete;
  ~SharedRanks();
};

}  // namespace xray::detail
