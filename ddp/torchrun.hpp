// Ranks that torchrun, or anything that sets its variables, has started already.
#pragma once

#include "ddp/launch.hpp"

namespace xray::detail {

struct Torchrun {
  int rank;
  int world;
  std::string host;
  int port;
};

/// Nothing unless RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT describe two ranks or more.
std::optional<Torchrun> find_torchrun(const std::string& operation);

/// The first `world` ranks of the job run the function, and all ranks get the results.
std::vector<std::string> run_under_torchrun(const Torchrun& job, const Launch& launch, int world,
                                            const RankFunction& function);

}  // namespace xray::detail
