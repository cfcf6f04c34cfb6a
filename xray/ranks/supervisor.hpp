// Decides when a run on ranks is over. A launcher only reports what its processes do.
#pragma once

#include "xray/ranks/rank_states.hpp"

namespace xray::detail {

/// Times are in seconds, on any clock that never goes back.
class Supervisor {
 public:
  Supervisor(RunRules rules, double now);

  /// The rank has sent a state, packed by pack_state.
  void reported(int rank, std::string_view packed);
  void printed(int rank, std::string_view output);
  /// The rank's process is gone, and all that it wrote has been reported. `code` is its exit status
  /// or minus its signal. `hint` joins the message if the rank had not reached the step.
  void ended(int rank, int code, std::string_view hint = "");
  /// Whether a signal has the process stopped now, which matters only once the time is up.
  void set_stopped(int rank, bool stopped) { stopped_.at(rank) = stopped; }

  /// As results_of. The step's timeout starts at the first call that finds every rank in the step.
  std::optional<Fields> results(double now);

 private:
  RunRules rules_;
  std::vector<RankState> states_;
  std::vector<bool> stopped_;
  bool all_started_ = false;
  double since_;
};

}  // namespace xray::detail
