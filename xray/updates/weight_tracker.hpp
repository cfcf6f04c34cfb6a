// From the probe's weights to the gradient that SGD must have applied to them.
//
// After each update the front end puts the planted values back, so that every forward pass sees the
// same probe. But a loop that keeps its own copy of the weights writes that copy into the probe,
// and the copy holds all updates so far. To recognise this, one entry of the embedding is a mark,
// in the row of an id that is never an input. Each time the values are put back, the mark's sign is
// flipped. If the previous sign returns, the weights came from a copy.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "xray/tracing/probe_weights.hpp"

namespace xray::detail {

/// The embedding and the head, or their gradients: [V, hidden] each. `head` may be empty.
struct Matrices {
  std::span<const double> embedding;
  std::span<const double> head;
};

struct Rates {
  double embedding = 1;
  /// Not set: the head's update is not judged.
  std::optional<double> head;
};

struct WeightChange {
  /// The gradients that the change implies, [V, hidden] each. `head` is empty if it is not judged.
  std::vector<double> embedding;
  std::vector<double> head;
  /// The coarsest type that holds the change exactly, so that it has passed through that type.
  Precision type = Precision::float64;
  /// What rounding against the earlier values may have added to a token's weight, as read from the
  /// embedding and from the head.
  double noise = 0;
  double head_noise = 0;
  /// The same for a change that is below float16's range.
  double underflow = 0;
};

/// The coarsest type with enough bits for all the values.
Precision type_of_values(std::span<const double> values);

class WeightTracker {
 public:
  WeightTracker(const Batch& batch, const ProbeWeights& planted);

  /// The values that the probe is to have at each forward pass.
  const std::vector<double>& embedding() const { return embedding_; }
  const std::vector<double>& head() const { return head_; }

  /// The change that led to these weights, or nothing if they are an old copy written back, or
  /// have only decayed.
  /// `stored` is their type. Afterwards, embedding() and head() must be put in their place.
  std::optional<WeightChange> take(const Matrices& now, const Rates& rates, Precision stored);

 private:
  void read_head(std::span<const double> base, std::span<const double> now, double rate,
                 Precision stored, WeightChange& change) const;

  const ProbeWeights& planted_;
  size_t mark_;
  std::vector<double> embedding_;
  std::vector<double> head_;
  /// As the last update left them.
  std::vector<double> found_embedding_;
  std::vector<double> found_head_;
};

}  // namespace xray::detail
