// Sequences that are cut into shards, as under context parallelism.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "xray/report/reading.hpp"
#include "xray/tracing/tracer.hpp"

namespace xray::detail {

/// The tokens of one forward pass, as ranges of indices into Layout::slots, here called places.
using Fed = std::vector<Run>;

/// Recognises any piece of a sequence in the ids of a forward pass.
class TokenFinder {
 public:
  explicit TokenFinder(const Batch& batch);

  Fed find(std::span<const int64_t> ids) const;

 private:
  int place_of_pair(std::span<const int64_t> ids, size_t t) const;

  int64_t vocab_;
  std::vector<int> starts_;
  /// The place of each id, and of the first id of each pair. Negative unless it occurs just once.
  std::vector<int> by_id_;
  std::vector<int> by_pair_;
};

/// The weights if each shard divides by its own count of targets. Empty unless some forward pass
/// in fed[rank][pass] held only a part of a sequence.
std::vector<Rival> shard_rivals(const Reading& reading, const std::vector<std::vector<Fed>>& fed);

}  // namespace xray::detail
