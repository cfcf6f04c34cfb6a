// Ranks as processes on this machine. Each is this executable, started again.
#pragma once

#include <list>

#include "ddp/descriptor.hpp"
#include "xray/ranks/rank_states.hpp"

namespace xray::detail {

/// The launcher's side. The ranks are killed when this object, or the thread that made them, ends.
class LocalRanks {
 public:
  LocalRanks();
  ~LocalRanks();

  /// Starts the ranks that are missing, with this program's arguments and then `arguments`. Hands
  /// them the job, and returns each one's result. A failure ends them all.
  Fields run(const RunRules& rules, const Fields& arguments, const std::string& job);

 private:
  class Process;

  /// Ranks exchange their addresses in the first file, and read their job from the second. The
  /// files have no names, so nothing can leave them behind.
  Descriptor store_;
  Descriptor job_;
  std::list<Process> ranks_;
};

/// A rank's side. Both functions wait for the launcher, and end the process if that is gone.
struct LauncherLink {
  int index;
  Descriptor socket;
  Descriptor store;
  Descriptor job;

  std::string next_job() const;
  void report(const RankState& state) const;
};

/// Null unless LocalRanks started this very process.
const LauncherLink* launcher_link();

}  // namespace xray::detail
