// A training loop composed at random, which keeps its own books of what it trains.
#pragma once

#include <array>
#include <random>
#include <string>

#include "token_xray/measure.hpp"

namespace random_loop {

inline constexpr std::array kFaults{
    "none",           "microbatch-mean", "sequence-mean",   "per-rank-mean",   "no-world-factor",
    "never-reduced",  "divided-twice",   "count-unshifted", "count-positions", "dropped",
    "repeated",       "double-shift",    "missing-shift",   "lost-last",       "prompts-trained",
    "padding-scored", "first-scored",    "one-weight-off",  "scale-off",       "z-loss",
    "smoothing",      "detached-head",   "microbatch-off"};

struct Loop {
  std::vector<int64_t> lengths;
  /// The order in which sequences are dealt to the ranks.
  std::vector<int> order;
  int ranks = 1;
  int micro = 1;
  enum { right, left, packed } layout = right;
  /// Positions per call of the head. 0: all at once.
  int chunk = 0;
  bool upcasts = false;
  /// Whether the loss is a micro-batch's mean times its share of the targets, and not a sum.
  bool takes_means = false;
  std::string type;
  xray::Options options;

  std::string fault = "none";
  /// For the faults that come in any size.
  double amount = 0;
};

Loop right_loop(std::mt19937_64& random);
Loop with_fault(Loop loop, std::mt19937_64& random);
/// A factor on all weights or on one micro-batch, from 0.2% to 2% away from 1.
Loop with_small_factor(Loop loop, std::mt19937_64& random);
std::ostream& operator<<(std::ostream& out, const Loop& loop);

struct Result {
  xray::Report report;
  /// By the loop's own books, the largest error in any logit's gradient, in units of 1/N.
  double error;
  bool reuses_ids;
};

/// The ranks take turns in this process. Their gradients are averaged as an all-reduce would, and
/// their readings are merged as measure_ddp merges them.
Result run(const Loop& loop);

}  // namespace random_loop
