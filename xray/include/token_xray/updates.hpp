// Updates as the probe's weights show them, beside the gradients that they were made from.
#pragma once

#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "token_xray/sequences.hpp"
#include "token_xray/verdict.hpp"

namespace xray {

namespace detail {
struct UpdateRecord;
struct EpochRecord;
}  // namespace detail

/// 97 short sequences. Their number leaves a last window of one sequence where a window holds 2, 3,
/// 4, 6, 8, 12, 16, 24, 32 or 48, and a short one at any other size, since it is prime.
Lengths default_epoch_lengths();

/// What the loop does between its backward passes and the weights.
struct LoopOptions {
  /// The learning rate of the loop's own SGD. The optimizer that a measurement hands out starts at
  /// this rate, or at 1, and may be rescheduled.
  std::optional<double> lr{};
  /// Runs the loop only once, with a gradient so large that clipping acts on it, and judges the
  /// weights up to a common factor.
  bool clipping = false;
};

/// One change of the probe's weights. Its reports have one row for each of sequences().
class Update {
 public:
  explicit Update(std::shared_ptr<const detail::UpdateRecord> record);

  /// The sequences that the update was made for, as indices into those that the loop was given.
  const std::vector<int>& sequences() const;
  /// The gradient that the optimizer was handed or, if the optimizer was not seen, the sum of the
  /// backward passes.
  Report gradient() const;
  bool optimizer_seen() const;
  /// The change in the weights, divided by the learning rate.
  Report applied() const;

  /// w · N in the gradient and in the update, by sequence.
  std::string table() const;

  /// For the library's own use.
  const detail::UpdateRecord& record() const { return *record_; }

 private:
  std::shared_ptr<const detail::UpdateRecord> record_;
};

/// All updates of a loop.
class Epoch {
 public:
  explicit Epoch(std::shared_ptr<const detail::EpochRecord> record);

  const std::vector<Update>& updates() const;
  /// How often each sequence moved the weights: 0 for one without targets.
  std::vector<int> times_trained() const;

  /// One line per update; of a long epoch, the first and the last ones.
  std::string table() const;

  /// For the library's own use.
  const detail::EpochRecord& record() const { return *record_; }

 private:
  std::shared_ptr<const detail::EpochRecord> record_;
};

/// Where a fault enters: in the gradient, or between it and the weights. `none` on a pass, and
/// where the readings cannot tell.
enum class Stage { none, gradient, update };

struct UpdateVerdict : Verdict {
  Stage enters = Stage::none;
};

/// Judges the change in the weights: against a token mean, or against the intended weights.
UpdateVerdict check_update(const Update& update, std::optional<double> tolerance = {});
UpdateVerdict check_update(const Update& update, const Objective& intended,
                           std::optional<double> tolerance = {});

/// Every sequence that has targets is trained exactly once in each of `epochs` passes over the
/// data, under whatever objective.
UpdateVerdict check_trained_once(const Epoch& epoch, int epochs = 1);

/// The same, and every update is a token mean over its own sequences.
UpdateVerdict check_epoch(const Epoch& epoch, int epochs = 1, std::optional<double> tolerance = {});

std::ostream& operator<<(std::ostream& out, const Update& update);
std::ostream& operator<<(std::ostream& out, const Epoch& epoch);
std::ostream& operator<<(std::ostream& out, Stage stage);

}  // namespace xray
