#include "token_xray/samplers.hpp"

#include <cstdint>

#include "intended/require.hpp"

namespace xray::intended {
namespace {

constexpr int64_t kMaxSlots = int64_t{1} << 24;

void require_order(std::string_view operation, const std::vector<int>& order, int samples) {
  if (order.empty()) return;
  require(order.size() == samples, operation, ": there are ", samples,
          " samples but the order has ", order.size(), ". List each sample once.");
  std::vector<bool> listed(samples);
  for (const int i : order) {
    require(i >= 0 && i < samples, operation, ": the order names sample ", i, ", but there are ",
            samples, " samples, numbered from 0.");
    require(!listed[i], operation, ": the order names sample ", i,
            " twice. List each sample once.");
    listed[i] = true;
  }
}

/// Gives each rank in turn `stride` consecutive slots.
Split shard(std::string_view operation, int samples, int ranks, int stride,
            const Sampling& sampling) {
  require(samples >= 0, operation, ": the number of samples cannot be ", samples, ".");
  require(ranks >= 1, operation, ": there must be at least 1 rank, but there are ", ranks, ".");
  require(sampling.batch_size >= 1, operation, ": batch_size must be at least 1, but is ",
          sampling.batch_size, ".");
  const int64_t round = int64_t{ranks} * stride;
  require(samples <= kMaxSlots && round <= kMaxSlots, operation, ": at most ", kMaxSlots,
          " samples can be dealt out, but there are ", samples, " in rounds of ", round, ".");
  require_order(operation, sampling.order, samples);

  const int64_t total = (samples + (sampling.drop_last ? 0 : round - 1)) / round * round;
  Split split(ranks);
  for (int64_t slot = 0; slot < total; ++slot) {
    auto& rank = split[slot / stride % ranks];
    if (rank.empty() || rank.back().size() == sampling.batch_size) rank.emplace_back();
    const int place = slot % samples;
    rank.back().push_back(sampling.order.empty() ? place : sampling.order[place]);
  }
  return split;
}

}  // namespace

Split distributed_sampler(int samples, int ranks, const Sampling& sampling) {
  return shard("distributed_sampler", samples, ranks, 1, sampling);
}

Split accelerate_shards(int samples, int ranks, const Sampling& sampling) {
  return shard("accelerate_shards", samples, ranks, sampling.batch_size, sampling);
}

std::vector<int> copies(const Split& split, int sequences) {
  require(sequences >= 0, "copies: the number of sequences cannot be ", sequences, ".");
  std::vector<int> counts(sequences);
  for (const auto& rank : split) {
    if (rank.empty()) continue;
    detail::require_split("copies", {rank}, sequences);
    for (const auto& microbatch : rank) {
      for (const int i : microbatch) ++counts[i];
    }
  }
  return counts;
}

}  // namespace xray::intended
