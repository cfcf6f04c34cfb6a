#include "xray/ranks/shards.hpp"

#include <algorithm>
#include <set>

namespace xray::detail {
namespace {

constexpr int kNowhere = -1;
constexpr int kAmbiguous = -2;

void note(int& known, int place) { known = known == kNowhere ? place : kAmbiguous; }

struct Target {
  int sequence = -1;
  int index = -1;
};
using Shard = std::vector<Target>;

/// For each place, the target that its token predicts, if any.
std::vector<Target> predictions_of(const Reading& reading) {
  std::vector<Target> targets;
  for (int i = 0; i < std::ssize(reading.runs); ++i) {
    const size_t start = targets.size();
    targets.resize(start + reading.seen_lengths[i]);
    int index = 0;
    for (const Run& run : reading.runs[i]) {
      for (int t = run.begin; t < run.end; ++t) targets[start + t - 1] = {i, index++};
    }
  }
  return targets;
}

bool holds_part_of_a_sequence(const Reading& reading, const Shard& shard) {
  std::map<int, int> held;
  for (const Target& target : shard) ++held[target.sequence];
  return std::ranges::any_of(
      held, [&](const auto& entry) { return entry.second < reading.targets[entry.first]; });
}

/// w = 1 / (shards · targets in the shard).
Rival mean_of_means(const Reading& reading, const std::vector<Shard>& shards) {
  Weights weights;
  for (const int targets : reading.targets) weights.emplace_back(targets);
  for (const Shard& shard : shards) {
    for (const auto [i, t] : shard) weights[i][t] += 1.0 / shards.size() / shard.size();
  }
  return {{"shard-mean", "sequences are cut into shards, and each divides by its own target count",
           "sum the token losses of each shard, and divide by the targets of the whole update, "
           "summed over all ranks."},
          weights};
}

}  // namespace

TokenFinder::TokenFinder(const Batch& batch)
    : vocab_(batch.vocab),
      starts_(batch.starts),
      by_id_(vocab_, kNowhere),
      by_pair_(vocab_ * vocab_, kNowhere) {
  const auto& slots = batch.layout.slots;
  for (size_t i = 0; i + 1 < batch.starts.size(); ++i) {
    for (int place = batch.starts[i]; place < batch.starts[i + 1]; ++place) {
      if (slots[place] >= batch.layout.reserved) note(by_id_[slots[place]], place);
      if (place + 1 < batch.starts[i + 1]) {
        note(by_pair_[slots[place] * vocab_ + slots[place + 1]], place);
      }
    }
  }
}

int TokenFinder::place_of_pair(std::span<const int64_t> ids, size_t t) const {
  const auto known = [&](size_t at) { return at < ids.size() && ids[at] >= 0 && ids[at] < vocab_; };
  return known(t) && known(t + 1) ? by_pair_[ids[t] * vocab_ + ids[t + 1]] : kNowhere;
}

Fed TokenFinder::find(std::span<const int64_t> ids) const {
  Fed runs;
  for (size_t t = 0; t < ids.size(); ++t) {
    if (ids[t] < 0 || ids[t] >= vocab_) continue;
    // Where two rows meet, their ids may form a pair by chance. So a run goes on for as long as it
    // can, unless the first three ids of a sequence follow.
    const int before = t == 0 ? kNowhere : place_of_pair(ids, t - 1);
    const int place = by_id_[ids[t]] >= 0 ? by_id_[ids[t]] : place_of_pair(ids, t);
    const bool continues = before >= 0 && !runs.empty() && runs.back().end == before + 1;
    const bool opens =
        std::ranges::binary_search(starts_, place) && place_of_pair(ids, t + 1) == place + 1;
    if (continues && !opens) {
      ++runs.back().end;
    } else if (place >= 0) {
      runs.push_back({place, place + 1});
    }
  }
  return runs;
}

std::vector<Rival> shard_rivals(const Reading& reading, const std::vector<std::vector<Fed>>& fed) {
  std::set<int> beginnings;
  for (const auto& rank : fed) {
    for (const Fed& pass : rank) {
      for (const Run& run : pass) beginnings.insert(run.begin);
    }
  }
  const std::vector<Target> predicted = predictions_of(reading);
  std::vector<Shard> passes;
  std::vector<Shard> ranks;
  for (const auto& rank : fed) {
    Shard& of_rank = ranks.emplace_back();
    for (const Fed& pass : rank) {
      Shard& of_pass = passes.emplace_back();
      for (const auto [begin, end] : pass) {
        // A shard may end with the first token of the next one, which is only its last label.
        const bool overlaps = end - begin > 1 && beginnings.contains(end - 1);
        for (int place = begin; place < end - overlaps; ++place) {
          if (predicted.at(place).sequence >= 0) of_pass.push_back(predicted[place]);
        }
      }
      of_rank.insert(of_rank.end(), of_pass.begin(), of_pass.end());
    }
  }
  const auto is_cut = [&](const Shard& shard) { return holds_part_of_a_sequence(reading, shard); };
  if (std::ranges::none_of(ranks, is_cut)) return {};
  std::vector<Rival> rivals{mean_of_means(reading, passes)};
  if (passes.size() != ranks.size()) rivals.push_back(mean_of_means(reading, ranks));
  return rivals;
}

}  // namespace xray::detail
