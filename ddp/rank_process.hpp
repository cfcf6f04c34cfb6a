// A rank is this executable, started again.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ddp/channel.hpp"

namespace xray::detail {

/// The launcher's handle on a rank. The rank is killed when the handle or the thread that made it
/// ends.
class RankProcess {
 public:
  /// The rank gets this program's arguments and then `more_arguments`.
  RankProcess(int index, const Descriptor& store, const std::vector<std::string>& more_arguments);
  ~RankProcess();

  Channel& channel();
  /// Its stdout and stderr together.
  const Descriptor& output() const;
  /// Its exit status or minus its signal, once it has ended.
  std::optional<int> ended() const;
  bool stopped() const;
  /// Kills the rank and what it started, without waiting.
  void kill() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// What a rank inherits.
struct Inheritance {
  int index;
  Channel launcher;
  Descriptor store;
};

/// Null unless a RankProcess started this very process.
Inheritance* inheritance();

}  // namespace xray::detail
