#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <memory>

namespace xray {

namespace detail {
struct ProbeState;
}

/// What goes with the input ids. Each tensor may be left out.
struct Inputs {
  /// [rows, length], non-zero at real tokens; attention is causal among those. Or the whole rule,
  /// as [rows, length, length] or [rows, 1, length, length]: true or non-zero where a query may see
  /// a key or, in a floating type, added to the scores. A first size of 1 serves all rows.
  torch::Tensor attention_mask{};
  /// [rows, length], [1, length] or [length]. As in transformers, a position that does not follow
  /// its neighbour starts a new document, but only if there is no attention mask.
  torch::Tensor position_ids{};
  /// [documents + 1]: where each document starts in the flattened ids, and then their number.
  torch::Tensor cumulative_lengths{};
};

/// A tiny LLaMA that stands in for the user's model during a measurement.
class Probe : public torch::nn::Module {
 public:
  explicit Probe(std::shared_ptr<detail::ProbeState> state);

  /// [rows, length] ids -> [rows, length, V] logits. An id outside the vocabulary throws
  /// std::invalid_argument.
  torch::Tensor forward(const torch::Tensor& input_ids, const Inputs& inputs = {});

  /// The mean cross-entropy of each position against the next one's label, skipping labels of -100.
  /// With a `denominator`, their sum divided by it.
  torch::Tensor loss(const torch::Tensor& input_ids, const torch::Tensor& labels,
                     const Inputs& inputs = {}, std::optional<double> denominator = {});

  /// [rows, length] ids -> [rows, length, hidden], after the final norm.
  torch::Tensor hidden_states(const torch::Tensor& input_ids, const Inputs& inputs = {});
  /// [..., hidden] -> [..., V]
  torch::Tensor head(const torch::Tensor& hidden_states);
  /// [V, hidden]. The head has no bias.
  torch::Tensor head_weight() const;

  int64_t vocab_size() const;
  int64_t hidden_size() const;
  torch::Device device() const;

  /// For the library's own use.
  detail::ProbeState& state() const { return *state_; }

 private:
  std::shared_ptr<detail::ProbeState> state_;
};

}  // namespace xray
