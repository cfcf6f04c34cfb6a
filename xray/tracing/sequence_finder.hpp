#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

#include "xray/tracing/tracer.hpp"

namespace xray::detail {

/// Recognises the sequences of a batch in the ids that a step feeds to the model, however they are
/// padded, packed or shifted.
class SequenceFinder {
 public:
  explicit SequenceFinder(const Batch& batch);

  /// The sequences in one forward pass, in order of appearance, each as often as it occurs. A
  /// sequence is found by its first distinctive id or pair, so one that is cut into shards is found
  /// in one shard only.
  std::vector<int> find(std::span<const int64_t> ids) const;

  /// Whether every sequence that has a target can be found.
  bool complete() const { return complete_; }

 private:
  /// A sequence, and the ids by which it is recognised.
  struct Signature {
    int sequence;
    std::vector<int64_t> ids;
  };

  int64_t vocab_;
  std::vector<int> by_id_;
  std::vector<bool> starts_signature_;
  std::unordered_map<int64_t, Signature> by_pair_;
  bool complete_ = true;
};

}  // namespace xray::detail
