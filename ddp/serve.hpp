// What happens in a rank once it has come to its call.
#pragma once

#include "ddp/launch.hpp"

namespace xray::detail {

/// Runs the function. An exception, or an assertion that fails in it, becomes the state `threw`.
RankState attempt(const RankFunction& function, Rank& rank);

/// Whether this thread is inside such a function.
bool in_step();

/// Connects to the other ranks under `prefix`, runs the function and keeps the launcher informed.
/// The connections stay open until the next call, because slower ranks may still be using them.
void serve(const Launch& launch, int world, const std::string& prefix,
           const RankFunction& function);

}  // namespace xray::detail
