#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace xray {

/// Token ids, one vector per sequence.
using Sequences = std::vector<std::vector<int64_t>>;

/// Reserved ids. Tracer sequences hold none of them unless the options ask for it.
inline constexpr int64_t kPadId = 0;
inline constexpr int64_t kBosId = 1;
inline constexpr int64_t kEosId = 2;

/// Tokens per sequence, from a braced list or a vector of any integer type.
class Lengths {
 public:
  Lengths(std::initializer_list<int64_t> lengths) : values_(lengths) {}

  template <std::integral Integer>
  Lengths(const std::vector<Integer>& lengths) : values_(lengths.begin(), lengths.end()) {}

  const std::vector<int64_t>& values() const { return values_; }

 private:
  std::vector<int64_t> values_;
};

/// One sequence holds 19 of the 31 targets, so that no split into groups is even.
inline Lengths default_lengths() { return {3, 2, 4, 20, 2, 3, 2, 3}; }

}  // namespace xray
