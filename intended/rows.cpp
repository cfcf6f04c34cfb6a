#include "intended/rows.hpp"

#include <algorithm>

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

void require_finite(std::string_view operation, std::string_view name, double value) {
  require(std::isfinite(value), operation, ": ", name, " must be finite, but is ", value, ".");
}

void require_positive(std::string_view operation, std::string_view name, double value) {
  require(value > 0 && std::isfinite(value), operation, ": ", name,
          " must be positive and finite, but is ", value, ".");
}

void require_like(std::string_view operation, std::string_view name, const Weights& values,
                  const Weights& like) {
  require(values.size() == like.size(), operation, ": there are ", like.size(),
          " completions, but ", name, " has ", values.size(), " rows. Give one row for each.");
  for (size_t i = 0; i < like.size(); ++i) {
    require(values[i].size() == like[i].size(), operation, ": completion ", i, " has ",
            like[i].size(), " tokens, but ", name, "[", i, "] has ", values[i].size(),
            " values. Give one for each token.");
    for (const double value : values[i]) require_finite(operation, name, value);
  }
}

Weights difference(const Weights& first, const Weights& second) {
  Weights result = first;
  for (size_t i = 0; i < result.size(); ++i) {
    for (size_t t = 0; t < result[i].size(); ++t) result[i][t] -= second[i][t];
  }
  return result;
}

Split split_or_whole(std::string_view operation, const Split& split, size_t rows) {
  require(rows > 0, operation, ": there is no completion at all.");
  if (split.empty()) return intended::microbatches(rows, rows);
  require_split(operation, split, rows);
  return split;
}

std::vector<std::vector<int>> rows_by_rank(const Split& split) {
  std::vector<std::vector<int>> ranks(split.size());
  std::ranges::transform(split, ranks.begin(), joined<int>);
  return ranks;
}

std::vector<int> group_sizes_of(std::string_view operation, const std::vector<int>& sizes,
                                size_t rows) {
  require(rows > 0, operation, ": there is no completion at all.");
  if (sizes.empty()) return {static_cast<int>(rows)};
  for (const int size : sizes) {
    require(size >= 1, operation, ": a group cannot have ", size, " completions.");
  }
  if (sizes.size() == 1) {
    require(rows % sizes[0] == 0, operation, ": ", rows,
            " completions do not make whole groups of ", sizes[0], ".");
    return std::vector<int>(rows / sizes[0], sizes[0]);
  }
  const int64_t grouped = std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
  require(grouped == rows, operation, ": the groups hold ", grouped, " completions, but there are ",
          rows, ".");
  return sizes;
}

}  // namespace xray::detail
