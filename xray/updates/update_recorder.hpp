// Reads each update of a loop from the change in the weights. The trial's recorder feeds it.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "xray/tracing/token_loss.hpp"
#include "xray/updates/update_record.hpp"
#include "xray/updates/weight_tracker.hpp"

namespace xray::detail {

/// Refuses a learning rate that is not positive and finite.
void require_loop_options(std::string_view operation, const LoopOptions& options);

/// Planting::shrink for these options.
std::optional<double> shrink_for(const LoopOptions& options);

/// The state of the probe and of the trial at the moment of an event.
struct Conditions {
  /// An empty reading, which gives the forward passes, precision, versions, notes and blind spots.
  Reading like;
  Precision stored = Precision::float64;
  bool head_trainable = true;
  /// Whether the head differs from the planted one.
  bool head_changed = false;
};

class UpdateRecorder {
 public:
  /// The batch and the planted values must outlive the recorder.
  UpdateRecorder(const Batch& batch, const ProbeWeights& planted, TokenLoss loss,
                 const LoopOptions& options, std::optional<double> tolerance);

  /// What one backward pass gives the embedding or the head. The other is empty.
  void saw_backward(const Matrices& gradient);
  void saw_change_in_backward() { open_.in_backward = true; }
  /// An optimizer is about to apply this gradient. Returns whether that has ended an update.
  bool saw_step(const Matrices& gradient, const Conditions& conditions);
  /// The rates of the next update, in place of the declared one.
  void saw_rates(const Rates& rates) { open_.rates = rates; }
  /// The next update has no reading.
  void refuse(Cause why) { open_.unreadable = std::move(why); }
  /// The weights have changed. Returns whether that was an update, which then gets the findings.
  bool saw_change(const Matrices& now, const Conditions& conditions, std::vector<Cause> findings);
  const WeightTracker& weights() const { return weights_; }

  void set_handling(size_t update, const GradientHandling& handling);

  /// Call one of these at the end. `unapplied` says that gradient came after the last update.
  Update update(const Conditions& conditions, bool unapplied);
  Epoch epoch(const Conditions& conditions, bool unapplied);

 private:
  /// What has happened since the last update.
  struct Open {
    std::vector<double> embedding;
    std::vector<double> head;
    int backward_passes = 0;
    /// The norm of the first pass's gradient. Any clipping limit below it is sure to act.
    double first_norm = 0;
    bool in_backward = false;
    int steps = 0;
    std::optional<Reading> handed;
    std::optional<Rates> rates;
    std::optional<Cause> unreadable;
  };

  Reading read(const Matrices& gradient, const Conditions& conditions, Precision type) const;
  Reading read_gradient(const Matrices& gradient, const Conditions& conditions) const;
  UpdateRecord open_record(const Conditions& conditions) const;
  void read_change(const WeightChange& change, const Conditions& conditions, UpdateRecord& record);
  void close(UpdateRecord record);
  Cause why_no_update(const Reading& gradient, const Conditions& conditions) const;

  const Batch& batch_;
  const ProbeWeights& planted_;
  TokenLoss loss_;
  LoopOptions options_;
  std::optional<double> tolerance_;
  WeightTracker weights_;
  Open open_;
  /// The last update's weights, over all sequences.
  Weights previous_;
  bool momentum_ = false;
  std::vector<UpdateRecord> records_;
};

}  // namespace xray::detail
