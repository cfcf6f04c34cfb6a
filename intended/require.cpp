#include "intended/require.hpp"

namespace xray::detail {

using intended::require;

double total_targets(std::string_view operation, const std::vector<int>& targets) {
  double total = 0;
  for (size_t i = 0; i < targets.size(); ++i) {
    require(targets[i] >= 0, operation, ": a count of targets cannot be negative, but targets[", i,
            "] is ", targets[i], ".");
    total += targets[i];
  }
  require(total > 0, operation, ": there is no target at all. Give some sequence at least one.");
  return total;
}

void require_split(std::string_view operation, const Split& split, size_t sequences) {
  size_t microbatches = 0;
  for (const auto& rank : split) {
    microbatches += rank.size();
    for (const auto& microbatch : rank) {
      for (const int i : microbatch) {
        require(i >= 0 && i < sequences, operation, ": the split names sequence ", i,
                ", but there are ", sequences, " sequences, numbered from 0.");
      }
    }
  }
  require(microbatches > 0, operation,
          ": the split has no micro-batch. It lists ranks, then micro-batches, then sequences.");
}

}  // namespace xray::detail
