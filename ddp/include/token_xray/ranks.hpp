#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "token_xray/intended.hpp"
#include "token_xray/rank_failure.hpp"
#include "token_xray/sequences.hpp"

namespace c10d {
class ProcessGroup;
}

namespace xray {

/// How many processes run a step, and for how long.
struct Ranks {
  /// From 1 to 64. Default: the size of `split`, or torchrun's world size, or 2.
  std::optional<int> world{};
  /// For the step, counted from when every rank has reached it.
  std::chrono::duration<double> timeout = std::chrono::seconds(60);
  /// What Rank::share hands out. Default: to rank r every W-th sequence from r, as one micro-batch.
  Split split{};
};

namespace detail {

struct Group;

/// Where GoogleTest stands. <token_xray/gtest.hpp> supplies it, so the library needs no GoogleTest.
struct TestPlace {
  /// The running test, or else its suite. Empty outside both.
  std::string name;
  /// Runs just that much again.
  std::string filter;
  /// Tells apart the runs of --gtest_repeat.
  int64_t started = 0;
  /// Failed assertions so far.
  int failures = 0;
};
inline std::optional<TestPlace> (*test_place)() = nullptr;

}  // namespace detail

/// One process of a run, as its step sees it.
class Rank {
 public:
  Rank(std::shared_ptr<detail::Group> group, int index, int world, Split split);

  /// From 0 to world() - 1.
  int index() const { return index_; }
  int world() const { return world_; }
  /// All ranks, on Gloo.
  c10d::ProcessGroup& group() const;
  /// The sum over all ranks, from one all-reduce in float64.
  double sum(double value) const;

  /// This rank's part of Ranks::split, as indices and as sequences. A step may as well deal the
  /// sequences out itself: a report goes by what reached the model.
  std::vector<std::vector<int>> share(const Sequences& sequences) const;
  std::vector<Sequences> microbatches(const Sequences& sequences) const;

  /// For the library's own use.
  const detail::Group& state() const { return *group_; }

 private:
  std::shared_ptr<detail::Group> group_;
  int index_;
  int world_;
  Split split_;
};

}  // namespace xray
