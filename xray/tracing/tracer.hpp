// Tracer ids: sequences in which every (input id, target id) pair is unique, so that a cell of the
// embedding gradient belongs to one token while the vocabulary grows only as √N.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "xray/tracing/layout.hpp"

namespace xray::detail {

/// The kNeverTargets ids after the reserved ones are never targets, so their logits get only the
/// softmax's part of the gradient. The first kSinks of them, the sinks, hold most of the
/// probability. The others have as little as an ordinary id.
inline constexpr int kSinks = 3;
inline constexpr int kNeverTargets = 6;

struct Pair {
  int32_t input;
  int32_t target;
};

struct Batch {
  /// What the step is given.
  Sequences sequences;
  /// The layout, with every slot holding its id.
  Layout layout;
  /// Sequence i is layout.slots[starts[i]] up to layout.slots[starts[i + 1]].
  std::vector<int> starts;
  /// Targets per sequence, and their pairs, sequence after sequence. Pairs repeat only inside a
  /// shared prefix, between reserved ids, and next to either in a batch of over 1,024 sequences.
  std::vector<int> targets;
  std::vector<Pair> pairs;
  int vocab = 0;
  /// Whether no tracer id is used twice.
  bool unique_ids = true;

  int first_sink() const { return layout.reserved; }
  std::span<const int32_t> ids(size_t i) const {
    return std::span(layout.slots).subspan(starts[i], layout.lengths[i]);
  }
};

/// The same layout gives the same ids on every platform.
Batch make_batch(Layout layout);

/// Fills in the sequences, targets and pairs of a batch whose slots already hold their ids.
void list_targets(Batch& batch);

}  // namespace xray::detail
