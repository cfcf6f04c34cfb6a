// Finds leaks with extra backward passes. "The signal" is the gradient that the user's loss sends
// to the final hidden state. A gated pass sets the signal to zero at all but some places, sends it
// back through the model, and records which embedded tokens it reaches.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <span>
#include <vector>

#include "xray/leaks/leak_batch.hpp"
#include "xray/leaks/leak_causes.hpp"
#include "xray/leaks/leak_reading.hpp"

namespace xray::detail {

/// The norm of the gradient at each place of one forward pass's embedded ids.
struct Arrival {
  int forward;
  std::vector<double> norms;
};

/// Multiplies the signal by one factor per place, and sends it back through the model.
using GatedPass = std::function<std::vector<Arrival>(const std::vector<double>& gate)>;

/// The totals over all backward passes of one step. Each sum is of squared gradient norms.
struct LeakTally {
  explicit LeakTally(const LeakBatch& batch);

  struct Cell {
    double sum = 0;
    bool declared = true;
  };
  /// Per sequence: what its loss sent to its own tokens, to each other sequence and to padding.
  std::vector<double> own;
  std::vector<std::map<int, Cell>> others;
  std::vector<double> padding;
  /// Per sequence: the largest ratio of the norm after a cut to the norm before it.
  std::vector<double> future;
  Matrix token_map;
  /// How many gated passes went through each forward pass.
  std::map<int, int> passes;
  bool cut_everywhere = true;
  /// Whether any gradient went from one token to another. If none does, no leak can show.
  bool tokens_mix = false;
  LeakEvidence evidence;
};

/// Thrown by search_leaks when there can be no reading.
struct NoReading {
  Cause cause;
};

/// One bit mask per item, in which bit k says whether pass k includes the item. For any two items,
/// some pass includes the first and not the second. Masks with half of their bits set need the
/// fewest passes (Sperner's theorem).
std::vector<uint32_t> separating_codes(size_t items);

/// Adds the leaks of one signal to `tally`. `signal` has a norm per place of `forwards[forward]`.
void search_leaks(const LeakBatch& batch, const std::deque<Rows>& forwards, int forward,
                  std::span<const double> signal, const GatedPass& pass, LeakTally& tally);

}  // namespace xray::detail
