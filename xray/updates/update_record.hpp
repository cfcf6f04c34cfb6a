// The data behind an Update and an Epoch.
#pragma once

#include <optional>
#include <vector>

#include "token_xray/updates.hpp"
#include "xray/report/reading.hpp"

namespace xray::detail {

struct UpdateRecord {
  /// The readings have one row for each of these.
  std::vector<int> sequences;
  /// The sum of the backward passes, the gradient at the optimizer's step, and the update itself.
  Reading backward;
  std::optional<Reading> handed;
  Reading applied;

  int backward_passes = 0;
  /// Whether the weights changed while a backward pass ran.
  bool in_backward = false;
  /// Whether the learning rate was read from the optimizer, and not declared.
  bool rate_seen = false;
  /// A half-precision type that the update has passed through.
  std::optional<Precision> half_type;
  /// Set if a step that should have made one update made more, or left a gradient behind. It is
  /// also the first finding of `applied`.
  std::optional<Cause> surplus;

  const Reading& gradient() const { return handed ? *handed : backward; }
  /// The sequences in these rows.
  std::vector<int> among_all(std::vector<int> rows) const {
    for (int& row : rows) row = sequences[row];
    return rows;
  }
};

struct EpochRecord {
  /// The shape of the whole batch, with zero weights.
  Reading blank;
  std::vector<Update> updates;
  /// Set if the loop ended without an update that can be read.
  std::optional<Cause> no_reading;
  /// Sequences that ran backward after the last update.
  std::vector<int> leftover;
  /// Whether the probe got gradient after the last update.
  bool unapplied = false;
};

Update make_update(UpdateRecord record);

/// Why the update is not the sum of its backward passes, if a known fault fits.
std::optional<Cause> diagnose_update(const UpdateRecord& record, double tolerance);

/// Whether the reading is of the declared loss and nothing else.
inline bool is_pure(const Reading& reading) {
  return !reading.no_reading && reading.residual <= reading.tolerance;
}

/// From an epoch whose updates have a row for every sequence, one whose updates have rows for their
/// own sequences only.
Epoch with_own_rows(const Epoch& whole);

}  // namespace xray::detail
