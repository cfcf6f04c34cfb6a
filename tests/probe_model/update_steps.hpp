#pragma once

#include "tests/probe_model/steps.hpp"

namespace steps {

using torch::optim::Optimizer;

/// Consecutive windows of `size` sequences.
inline std::vector<Sequences> windows(const Sequences& sequences, size_t size) {
  std::vector<Sequences> all;
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (i % size == 0) all.emplace_back();
    all.back().push_back(sequences[i]);
  }
  return all;
}

inline void backward(Probe& model, const std::vector<int64_t>& sequence, double denominator) {
  model.loss(row(sequence), row(sequence), {}, denominator).backward();
}

inline void update(Probe& model, const Sequences& sequences, Optimizer& optimizer) {
  token_mean(model, sequences);
  optimizer.step();
  optimizer.zero_grad();
}

/// `window` on every two sequences, with the measurement's optimizer.
template <class Window>
auto in_pairs(Window window) {
  return [=](Probe& model, const Sequences& sequences, Optimizer& optimizer) {
    for (const Sequences& pair : windows(sequences, 2)) window(model, pair, optimizer);
  };
}

/// Updates of `size` sequences, with an optimizer that the measurement does not see.
template <class Own = torch::optim::SGD, class Settings>
auto with_own(const Settings& settings, size_t size) {
  return [=](Probe& model, const Sequences& sequences) {
    Own optimizer(model.parameters(), settings);
    for (const Sequences& window : windows(sequences, size)) update(model, window, optimizer);
  };
}

/// "pass", or the outcome, the main cause and the stage.
inline std::string told(const xray::UpdateVerdict& verdict) {
  if (verdict.passed()) return "pass";
  if (verdict.outcome == xray::Outcome::no_reading) return "no reading: " + verdict.causes.at(0).id;
  return verdict.causes.at(0).id + " at " + testing::PrintToString(verdict.enters);
}

}  // namespace steps
