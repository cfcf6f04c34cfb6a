#pragma once

#include <token_xray/gtest.hpp>

namespace steps {

using xray::Probe;
using xray::Sequences;

inline const std::vector<int> kShort{5, 9, 3, 12};
/// Too many tokens for an id each.
inline const std::vector<int> kLong{40, 310, 25, 180};

inline torch::Tensor row(const std::vector<int64_t>& ids) {
  return torch::tensor(ids).unsqueeze(0);
}

inline double targets(const Sequences& sequences) {
  double count = 0;
  for (const auto& ids : sequences) count += ids.size() - 1;
  return count;
}

/// A token mean, one sequence at a time, of `loss(logits, labels)`: a sum over [targets, V].
template <class Loss>
auto with_loss(Loss loss) {
  return [loss](Probe& model, const Sequences& sequences) {
    for (const auto& sequence : sequences) {
      const torch::Tensor ids = row(sequence).to(model.device());
      (loss(model.forward(ids)[0].slice(0, 0, -1), ids[0].slice(0, 1)) / targets(sequences))
          .backward();
    }
  };
}

inline torch::Tensor summed(const torch::Tensor& logits, const torch::Tensor& labels) {
  return torch::cross_entropy_loss(logits, labels, {}, at::Reduction::Sum);
}

inline void token_mean(Probe& model, const Sequences& sequences) {
  with_loss(summed)(model, sequences);
}

inline std::string cause(const xray::Report& report) {
  const xray::Verdict verdict = xray::check_token_mean(report);
  return verdict.passed() ? "pass" : verdict.causes.at(0).id;
}

}  // namespace steps
