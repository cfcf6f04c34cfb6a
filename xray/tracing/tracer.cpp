#include "xray/tracing/tracer.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "xray/support/require.hpp"
#include "xray/support/shuffle.hpp"

namespace xray::detail {
namespace {

/// In the slots, a token that repeats one of an earlier sequence.
constexpr int32_t kCopied = -2;
constexpr int kSpareIds = 1024;
/// A sequence of two tokens has a single input id, so it can be recognised in a forward pass only
/// if no other token has that id. This many such sequences get one.
constexpr int kOwnFirstIds = 256;
/// In a half type, only a token with an input id of its own has a precise weight. This many
/// sequences, spread evenly over the batch, get one at their last target.
constexpr int kOwnLastIds = 64;
/// In a batch of up to this many sequences, each ends on an id of its own.
constexpr int kOwnEndIds = 64;

/// A random Euler circuit over all pairs of an even and an odd id below 2 · half. Alternating
/// parity keeps the pairs of a missing or double shift off the circuit.
class Circuit {
 public:
  Circuit(int64_t steps, uint64_t seed) : half_(std::max(1.0, std::ceil(std::sqrt(steps / 2.0)))) {
    std::mt19937_64 random(seed);
    for (int id = 0; id < size(); ++id) {
      // The last exits form a tree that leads to the start, so the walk cannot get stuck early.
      auto& exits = exits_.emplace_back(permutation(half_, random));
      std::iter_swap(exits.begin(), std::ranges::find(exits, 0));
    }
  }

  int size() const { return 2 * half_; }

  int next() {
    const int id = at_;
    at_ = 2 * exits_[id].back() + 1 - id % 2;
    exits_[id].pop_back();
    return id;
  }

 private:
  int half_;
  std::vector<std::vector<int>> exits_;
  int at_ = 0;
};

void require_layout(const Layout& layout) {
  int64_t total = 0;
  for (const int length : layout.lengths) {
    require(length >= 1 + layout.adds_first + layout.adds_last, "layout: a sequence is empty.");
    require(total >= std::ssize(layout.scored) || !layout.scored[total],
            "layout: the first token of a sequence cannot be a target.");
    total += length;
  }
  require(layout.slots.size() == total && layout.scored.size() == total,
          "layout: there must be one slot and one flag for each token.");
  for (const int32_t id : layout.slots) {
    require(id >= kTracer && id < layout.reserved, "layout: id ", id, " is not a reserved id.");
  }
  require(layout.pad_id >= 0 && layout.pad_id < layout.reserved, "layout: pad_id is not reserved.");
  const int sequences = layout.lengths.size();
  for (const auto& [sequence, source, length] : layout.shared) {
    require(source >= 0 && source < sequence && sequence < sequences && length >= 0 &&
                length <= std::min(layout.lengths[sequence], layout.lengths[source]),
            "layout: sequence ", sequence, " cannot share ", length, " tokens with ", source, ".");
  }
  for (const int i : layout.boundary_targets) {
    require(i >= 0 && i + 1 < sequences, "layout: sequence ", i, " has no next one.");
  }
}

void assign_unique_ids(Layout& layout, int first, int count) {
  std::mt19937_64 random(layout.seed);
  std::vector<int> order = permutation(count, random);
  if (layout.seed == 0) std::ranges::sort(order);
  auto next = order.begin();
  for (int32_t& slot : layout.slots) {
    if (slot == kTracer) slot = first + *next++;
  }
}

void copy_prefix(Batch& batch, const SharedPrefix& prefix) {
  const auto slots = batch.layout.slots.begin();
  std::copy_n(slots + batch.starts[prefix.source], prefix.length,
              slots + batch.starts[prefix.sequence]);
}

/// Most tokens come from the circuit. One that stands next to a fixed or copied token takes a spare
/// id that has not stood there before, and a last token takes an id that is never an input.
void assign_reused_ids(Batch& batch, int first) {
  constexpr int32_t kSpare = -3;
  constexpr int32_t kEnd = -4;
  constexpr int32_t kOwn = -5;
  Layout& layout = batch.layout;
  auto& slots = layout.slots;
  const int sequences = layout.lengths.size();
  const auto given = [](int32_t slot) { return slot >= 0 || slot == kCopied; };
  for (int i = 0, own = 0; i < sequences; ++i) {
    const int begin = batch.starts[i];
    const int last = batch.starts[i + 1] - 1;
    for (int t = begin; t <= last; ++t) {
      if (slots[t] != kTracer) continue;
      if (t == last) {
        slots[t] = kEnd;
      } else if ((t > begin && given(slots[t - 1])) || given(slots[t + 1])) {
        slots[t] = kSpare;
      } else if (last == begin + 1 && own++ < kOwnFirstIds) {
        slots[t] = kOwn;
      }
    }
    if (int64_t{i} * kOwnLastIds / sequences == (i + int64_t{1}) * kOwnLastIds / sequences)
      continue;
    for (int t = last - 1; t >= begin; --t) {
      if (given(slots[t]) || !layout.scored[t + 1]) continue;
      slots[t] = kOwn;
      break;
    }
  }

  Circuit circuit(std::ranges::count(slots, kTracer), layout.seed);
  const int first_spare = first + circuit.size();
  const int first_end = first_spare + kSpareIds + kOwnFirstIds + kOwnLastIds;
  int next_own = first_spare + kSpareIds;
  for (int32_t& slot : slots) {
    if (slot == kTracer) slot = first + circuit.next();
    if (slot == kOwn) slot = next_own++;
  }

  // For each id, how many spare ids and end ids have followed it, and how many spare ids have
  // preceded it. The key -1 stands for no neighbour.
  std::unordered_map<int, int> spares_after, spares_before, ends_after;
  auto prefix = layout.shared.begin();
  for (int i = 0; i < sequences; ++i) {
    for (; prefix != layout.shared.end() && prefix->sequence == i; ++prefix) {
      copy_prefix(batch, *prefix);
    }
    for (int t = batch.starts[i]; t < batch.starts[i + 1]; ++t) {
      if (slots[t] >= 0) continue;
      const int before = t > batch.starts[i] ? slots[t - 1] : -1;
      if (slots[t] == kSpare) {
        const int after = std::max(slots[t + 1], -1);
        spares_after[-1] = spares_before[-1] = 0;
        int spare = std::max(spares_after[before], spares_before[after]);
        if (first_spare + spare % kSpareIds == before) ++spare;
        spares_after[before] = spares_before[after] = spare + 1;
        slots[t] = first_spare + spare % kSpareIds;
      } else if (sequences <= kOwnEndIds) {
        slots[t] = first_end + i;
      } else if (before >= first && before < first_spare) {
        slots[t] = first_end + 2 * ends_after[before]++ + (before - first) % 2;
      } else if (before >= first_spare + kSpareIds && t - 2 >= batch.starts[i]) {
        // After an id of its own, the parity is that which the circuit would have had.
        slots[t] = first_end + std::abs(slots[t - 2] + 1 - first) % 2;
      } else {
        slots[t] = first_end + (before < 0 ? 0 : ends_after[before]++ % kSpareIds);
      }
    }
  }
}

/// Closes the gaps between the ids from `first` on, and returns the size of the vocabulary.
int renumber(std::vector<int32_t>& slots, int first) {
  std::vector<int> renamed(std::max(first, std::ranges::max(slots) + 1));
  for (const int32_t id : slots) renamed[id] = 1;
  int vocab = 0;
  for (int id = 0; id < std::ssize(renamed); ++id) {
    if (id < first || renamed[id] == 1) renamed[id] = vocab++;
  }
  for (int32_t& id : slots) id = renamed[id];
  return vocab;
}

}  // namespace

Batch make_batch(Layout given) {
  require_layout(given);
  Batch batch{.layout = std::move(given), .starts = {0}};
  Layout& layout = batch.layout;
  std::ranges::stable_sort(layout.shared, {}, &SharedPrefix::sequence);
  for (const int length : layout.lengths) batch.starts.push_back(batch.starts.back() + length);
  for (const SharedPrefix& prefix : layout.shared) {
    std::fill_n(layout.slots.begin() + batch.starts[prefix.sequence], prefix.length, kCopied);
  }

  const int first = layout.reserved + kNeverTargets;
  const int64_t tracers = std::ranges::count(layout.slots, kTracer);
  batch.unique_ids = tracers <= layout.unique_up_to;
  if (batch.unique_ids) {
    assign_unique_ids(layout, first, tracers);
    for (const SharedPrefix& prefix : layout.shared) copy_prefix(batch, prefix);
  } else {
    assign_reused_ids(batch, first);
  }
  require(!layout.slots.empty(), "layout: there is no sequence.");
  batch.vocab = renumber(layout.slots, first);
  list_targets(batch);
  return batch;
}

void list_targets(Batch& batch) {
  const Layout& layout = batch.layout;
  std::vector<bool> crosses(layout.lengths.size());
  for (const int i : layout.boundary_targets) crosses[i] = true;
  for (size_t i = 0; i < layout.lengths.size(); ++i) {
    const auto ids = batch.ids(i);
    batch.sequences.emplace_back(ids.begin() + layout.adds_first, ids.end() - layout.adds_last);
    const size_t before = batch.pairs.size();
    for (int t = batch.starts[i] + 1; t < batch.starts[i + 1] + crosses[i]; ++t) {
      if (t == batch.starts[i + 1] || layout.scored[t]) {
        batch.pairs.push_back({layout.slots[t - 1], layout.slots[t]});
      }
    }
    batch.targets.push_back(batch.pairs.size() - before);
  }
  require(!batch.pairs.empty(), "layout: there is no target at all.");
}

}  // namespace xray::detail
