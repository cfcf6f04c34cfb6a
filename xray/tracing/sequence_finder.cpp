#include "xray/tracing/sequence_finder.hpp"

#include <algorithm>

namespace xray::detail {

SequenceFinder::SequenceFinder(const Batch& batch)
    : vocab_(batch.vocab), by_id_(batch.vocab, -1), starts_signature_(vocab_ * vocab_) {
  const Layout& layout = batch.layout;
  std::vector<int> uses(batch.vocab);
  for (const int32_t id : layout.slots) ++uses[id];
  std::vector<int> shared(layout.lengths.size());
  for (const auto& [sequence, source, length] : layout.shared) {
    shared[sequence] = std::max(shared[sequence], length);
    shared[source] = std::max(shared[source], length);
  }

  for (int i = 0; i < std::ssize(shared); ++i) {
    const auto ids = batch.ids(i);
    const int last = ids.size() - 1;
    int t = std::max(0, shared[i] - 1);
    while (t < last && ids[t] < layout.reserved) ++t;
    if (uses[ids[t]] == 1 && ids[t] >= layout.reserved) {
      by_id_[ids[t]] = i;
    } else if (t < last) {
      // Two more ids rule out a chance pair where rows meet. A step may leave out the last token.
      const auto signature = ids.subspan(t, std::clamp(last - t, 2, 4));
      const int64_t key = ids[t] * vocab_ + ids[t + 1];
      starts_signature_[key] = true;
      complete_ &= by_pair_.emplace(key, Signature{i, {signature.begin(), signature.end()}}).second;
    } else {
      complete_ &= batch.targets[i] == 0;
    }
  }
}

std::vector<int> SequenceFinder::find(std::span<const int64_t> ids) const {
  const auto known = [&](size_t t) { return t < ids.size() && ids[t] >= 0 && ids[t] < vocab_; };
  std::vector<int> found;
  for (size_t t = 0; t < ids.size(); ++t) {
    if (!known(t)) continue;
    if (by_id_[ids[t]] >= 0) found.push_back(by_id_[ids[t]]);
    if (!known(t + 1) || !starts_signature_[ids[t] * vocab_ + ids[t + 1]]) continue;
    const Signature& signature = by_pair_.at(ids[t] * vocab_ + ids[t + 1]);
    const auto here = ids.subspan(t, std::min(signature.ids.size(), ids.size() - t));
    if (std::ranges::equal(here, signature.ids)) found.push_back(signature.sequence);
  }
  return found;
}

}  // namespace xray::detail
