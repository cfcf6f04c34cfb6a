#include "xray/readout/unintended_targets.hpp"

#include <tuple>

namespace xray::detail {
namespace {

/// In order of precedence, where one pair of ids could have come about in several ways.
enum Kind { kPrompt, kSame, kSkipped, kBoundary, kPadding, kSpecial, kEarlier, kOther };
constexpr std::array kKindNames{"prompt",  "same-token", "skipped-token", "boundary",
                                "padding", "special",    "earlier-token", "other"};

struct Origin {
  Kind kind = kOther;
  int sequence = -1;
  int position = -1;
  int places = 0;

  void offer(Kind other, int in_sequence, int at_position) {
    if (places == 0 || other < kind) *this = {other, in_sequence, at_position, 0};
    if (other == kind) ++places;
  }
};

std::vector<Origin> origins(const Batch& batch, size_t vocab,
                            const std::vector<UnintendedPair>& pairs) {
  std::vector<int> index_of(vocab * vocab, -1);
  for (size_t s = 0; s < pairs.size(); ++s) {
    index_of[pairs[s].pair.input * vocab + pairs[s].pair.target] = s;
  }
  std::vector<Origin> found(pairs.size());
  // By id: where it stands at all, and where it ends or begins a sequence.
  std::vector<Origin> anywhere(vocab), ends(vocab);
  std::vector<bool> begins(vocab);
  const int sequences = batch.targets.size();
  for (int i = 0; i < sequences; ++i) {
    const auto ids = batch.ids(i);
    const int last = ids.size() - 1;
    for (int t = 0; t <= last; ++t) {
      const auto offer = [&](Kind kind, int target) {
        const int s = index_of[ids[t] * vocab + target];
        if (s >= 0) found[s].offer(kind, i, t);
      };
      anywhere[ids[t]].offer(kOther, i, t);
      if (ids[t] >= batch.layout.reserved) offer(kSame, ids[t]);
      if (t > 0) offer(kEarlier, ids[t - 1]);
      if (t + 1 <= last) offer(kPrompt, ids[t + 1]);
      if (t + 2 <= last) offer(kSkipped, ids[t + 2]);
      if (t == last && i + 1 < sequences) offer(kBoundary, batch.ids(i + 1).front());
    }
    ends[ids[last]].offer(kOther, i, last);
    begins[ids[0]] = true;
  }

  // Padding is the pad id, or any reserved id that follows itself.
  const auto reserved = [&](int id) { return id < batch.layout.reserved; };
  const auto pads = [&](int id) {
    return reserved(id) && (id == batch.layout.pad_id || index_of[id * vocab + id] >= 0);
  };
  for (size_t s = 0; s < pairs.size(); ++s) {
    if (found[s].kind < kEarlier) continue;
    const auto [a, b] = pairs[s].pair;
    const Kind kind = pads(a) || pads(b)                ? kPadding
                      : ends[a].places > 0 && begins[b] ? kBoundary
                      : reserved(a) || reserved(b)      ? kSpecial
                                                        : found[s].kind;
    if (kind == kEarlier) continue;
    found[s] = pads(a) ? Origin{} : ends[a].places > 0 ? ends[a] : anywhere[a];
    found[s].kind = kind;
  }
  return found;
}

}  // namespace

void locate_unintended(const GradientRows& gradient, const std::vector<UnintendedPair>& pairs,
                       Reading& reading) {
  if (pairs.empty()) return;
  const std::vector<Origin> found = origins(gradient.batch, gradient.vocab, pairs);
  std::vector<int> order(pairs.size());
  std::array<UnintendedTotal, kKindNames.size()> totals;
  for (size_t s = 0; s < pairs.size(); ++s) {
    order[s] = s;
    totals[found[s].kind].places += found[s].kind < kBoundary ? found[s].places : 1;
    totals[found[s].kind].weight += pairs[s].weight;
  }
  for (size_t kind = 0; kind < totals.size(); ++kind) {
    if (totals[kind].places > 0) reading.unintended_totals[kKindNames[kind]] = totals[kind];
  }

  if (order.size() > kListedUnintended) {
    std::ranges::nth_element(order, order.begin() + kListedUnintended, {},
                             [&](int s) { return std::pair(-std::abs(pairs[s].weight), s); });
    order.resize(kListedUnintended);
  }
  std::ranges::sort(order, {}, [&](int s) {
    return std::tuple(found[s].sequence < 0, found[s].sequence, found[s].position, s);
  });
  for (const int s : order) {
    reading.unintended.push_back({kKindNames[found[s].kind], found[s].sequence, found[s].position,
                                  std::max(found[s].places, 1), pairs[s].pair.input,
                                  pairs[s].pair.target, pairs[s].weight});
  }
}

}  // namespace xray::detail
