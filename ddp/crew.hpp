#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ddp/rank_process.hpp"

namespace xray::detail {

/// A call of run_on_ranks, as its launcher carries it out.
struct Order {
  std::string operation;
  int world;
  double timeout;
  double startup;
  std::vector<std::string> arguments;
  /// What each rank is sent.
  std::string job;
};

/// Rank processes under supervision.
class Crew {
 public:
  Crew();
  ~Crew() { dismiss(); }

  /// Starts the ranks that are missing and returns each one's result. A failure ends them all.
  std::vector<std::string> run(const Order& order);

 private:
  std::vector<RankState> supervise(const Order& order);
  void dismiss();

  /// A file without a name, where ranks exchange their addresses. Nothing can leave it behind.
  Descriptor store_;
  std::vector<std::unique_ptr<RankProcess>> ranks_;
};

}  // namespace xray::detail
