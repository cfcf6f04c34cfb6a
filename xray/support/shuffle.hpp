#pragma once

#include <numeric>
#include <random>
#include <vector>

namespace xray::detail {

/// 0 to size - 1 in random order. std::shuffle would differ between standard libraries, and a saved
/// plan must give the same ids everywhere.
inline std::vector<int> permutation(int size, std::mt19937_64& random) {
  std::vector<int> order(size);
  std::iota(order.begin(), order.end(), 0);
  for (int i = size - 1; i > 0; --i) std::swap(order[i], order[random() % (i + 1)]);
  return order;
}

}  // namespace xray::detail
