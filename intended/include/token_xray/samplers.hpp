// Closed forms of the samplers that deal an epoch out to ranks. Both fill `total` slots, and slot j
// holds order[j mod n], so padding repeats the head of the order and drop_last loses its tail.
//
//   n  samples;  W  ranks;  b  samples in a micro-batch
#pragma once

#include <vector>

#include "token_xray/intended.hpp"

namespace xray::intended {

struct Sampling {
  /// Samples in a micro-batch. DistributedSampler's last one may be shorter.
  int batch_size = 1;
  bool drop_last = false;
  /// The shuffled order, a permutation of 0 to n - 1. Empty: no shuffle.
  std::vector<int> order{};
};

/// torch's DistributedSampler: total = W · ceil(n / W), or floor with drop_last, and slot j goes to
/// rank j mod W.
Split distributed_sampler(int samples, int ranks, const Sampling& sampling = {});

/// Accelerate's sharding, which the transformers Trainer uses: total = W · b · ceil(n / (W · b)),
/// or floor with drop_last, and slot j goes to rank floor(j / b) mod W.
Split accelerate_shards(int samples, int ranks, const Sampling& sampling = {});

/// How often each of the sequences occurs in a split: what with_multiplicity takes.
std::vector<int> copies(const Split& split, int sequences);

}  // namespace xray::intended
