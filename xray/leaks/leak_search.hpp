// Finds leaks with gated backward passes. The signal is the gradient that the user's loss sends to
// the final hidden state. A pass lets it through at some places only, and sees where it arrives
// among the embedded ids.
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

/// What the searches of one step add up to. The sums are of squared norms.
struct LeakTally {
  explicit LeakTally(const LeakBatch& batch);

  struct Cell {
    double sum = 0;
    bool declared = true;
  };
  /// Per sequence.
  std::vector<double> own;
  std::vector<std::map<int, Cell>> others;
  std::vector<double> padding;
  /// Per sequence, the largest ratio of norms over its cuts.
  std::vector<double> future;
  Matrix token_map;
  /// Per forward pass.
  std::map<int, int> passes;
  bool cut_everywhere = true;
  LeakEvidence evidence;
};

/// Thrown by search_leaks when there can be no reading.
struct Spoiled {
  Cause cause;
};

/// One bit mask per item, for as few passes as can be, such that for any two items some pass has
/// the first and not the second: equally many bits, half of them set (Sperner's theorem).
std::vector<uint32_t> separating_codes(size_t items);

/// Follows one signal, given by its norm at each place of `forwards[forward]`.
void search_leaks(const LeakBatch& batch, const std::deque<Rows>& forwards, int forward,
                  std::span<const double> signal, const GatedPass& pass, LeakTally& tally);

}  // namespace xray::detail
