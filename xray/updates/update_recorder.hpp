// Turns what a front end sees of a loop into its updates.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "xray/tracing/sequence_finder.hpp"
#include "xray/tracing/token_loss.hpp"
#include "xray/updates/update_record.hpp"
#include "xray/updates/weight_tracker.hpp"

namespace xray::detail {

/// Refuses a learning rate that is not positive and finite.
void require_loop_options(std::string_view operation, const LoopOptions& options);

/// Planting::shrink for these options.
std::optional<double> shrink_for(const LoopOptions& options);

/// What the front end knows of the probe when it hands over numbers.
struct Conditions {
  /// Any reading of the probe: its precision, versions, notes and blind spots are used.
  Reading like;
  Precision stored = Precision::float64;
  bool head_trainable = true;
  /// Whether the head differs from the planted one.
  bool head_changed = false;
};

class UpdateRecorder {
 public:
  struct Settings {
    LoopOptions options;
    std::optional<double> tolerance;
    /// The loop should make one update of all sequences.
    bool one_update = false;
  };

  /// The batch and the planted values must outlive the recorder.
  UpdateRecorder(const Batch& batch, const ProbeWeights& planted, TokenLoss loss,
                 Settings settings);

  /// A forward pass with gradients on.
  void saw_forward(std::span<const int64_t> ids);
  /// What one backward pass gives the embedding or the head. The other is empty.
  void saw_backward(const Matrices& gradient);
  void saw_change_in_backward() { open_.in_backward = true; }
  /// A step of an optimizer that holds the probe's embedding is about to apply this gradient.
  void saw_step(const Matrices& gradient, const Conditions& conditions);
  /// The rates of the next update, in place of the declared one.
  void saw_rates(const Rates& rates) { open_.rates = rates; }
  /// The next update has no reading, or fails.
  void spoil(Cause why) { open_.spoilt = std::move(why); }
  void add_finding(Cause finding) { open_.findings = {std::move(finding)}; }

  /// Before each forward pass, before each step and at the end, compare the embedding with
  /// weights().embedding(). If it differs, call this, and then put weights() back in the probe.
  void saw_change(const Matrices& now, const Conditions& conditions);
  const WeightTracker& weights() const { return weights_; }

  /// Call one of these at the end.
  Update update(const Conditions& conditions);
  Epoch epoch(const Conditions& conditions);

 private:
  /// What has happened since the last update.
  struct Open {
    std::vector<std::vector<int>> passes;
    std::vector<int> pass_positions;
    std::vector<double> embedding;
    std::vector<double> head;
    int backward_passes = 0;
    /// Of the embedding's first gradient. Clipping to less is sure to act on it.
    double first_norm = 0;
    bool in_backward = false;
    int steps = 0;
    std::optional<Reading> handed;
    std::optional<Rates> rates;
    std::optional<Cause> spoilt;
    std::vector<Cause> findings;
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
  Settings settings_;
  SequenceFinder finder_;
  WeightTracker weights_;
  Open open_;
  /// The last update's weights, over all sequences.
  Weights previous_;
  bool momentum_ = false;
  std::vector<UpdateRecord> records_;
};

}  // namespace xray::detail
