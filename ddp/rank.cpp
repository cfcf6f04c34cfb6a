#include <utility>

#include "intended/require.hpp"
#include "token_xray/ranks.hpp"
#include "xray/support/require.hpp"

namespace xray {

Rank::Rank(std::shared_ptr<detail::Group> group, int index, int world, Split split)
    : group_(std::move(group)), index_(index), world_(world), split_(std::move(split)) {}

std::vector<std::vector<int>> Rank::share(const Sequences& sequences) const {
  if (!split_.empty()) {
    detail::require_split("Rank::share", split_, sequences.size());
    return split_[index_];
  }
  std::vector<int> own;
  for (size_t i = index_; i < sequences.size(); i += world_) own.push_back(i);
  return {own};
}

std::vector<Sequences> Rank::microbatches(const Sequences& sequences) const {
  std::vector<Sequences> batches;
  for (const auto& indices : share(sequences)) {
    Sequences& batch = batches.emplace_back();
    for (const int i : indices) batch.push_back(sequences[i]);
  }
  return batches;
}

}  // namespace xray
