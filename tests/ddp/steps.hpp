#pragma once

#include "token_xray/token_xray.hpp"

namespace steps {

/// The summed loss of one sequence, through `model`, which is a Probe or a Ddp.
template <class Model>
torch::Tensor loss_sum(Model& model, const std::vector<int64_t>& sequence) {
  const torch::Tensor ids = torch::tensor(sequence).unsqueeze(0);
  return model.loss(ids, ids, {}, 1.0);
}

inline double targets_in(const xray::Sequences& sequences) {
  double targets = 0;
  for (const auto& sequence : sequences) targets += sequence.size() - 1;
  return targets;
}

inline void token_mean(xray::Probe& model, const xray::Sequences& all, xray::Rank& rank) {
  xray::Ddp ddp(model, rank);
  const xray::Sequences own = rank.microbatches(all)[0];
  const double targets = rank.sum(targets_in(own));
  for (size_t i = 0; i < own.size(); ++i) {
    const auto guard = ddp.no_sync(i + 1 < own.size());
    (loss_sum(ddp, own[i]) * rank.world() / targets).backward();
  }
}

}  // namespace steps
