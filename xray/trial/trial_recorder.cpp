#include "xray/trial/trial_recorder.hpp"

#include <algorithm>
#include <utility>

#include "xray/readout/readout.hpp"
#include "xray/report/reading_causes.hpp"
#include "xray/report/select_sequences.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"
#include "xray/updates/update_causes.hpp"

namespace xray::detail {
namespace {

using Kind = GradientChange::Kind;

std::optional<Cause> why_unreadable(const ProbeCondition& probe) {
  if (probe.tied) return reading_cause::tied_embeddings();
  if (!probe.embedding_trainable) return reading_cause::frozen_embedding();
  if (probe.undeclared_float16) return reading_cause::undeclared_float16();
  if (!probe.as_planted) return reading_cause::weights_changed();
  if (probe.noisy) return reading_cause::noisy_hidden_state();
  return std::nullopt;
}

template <class Item>
void append(std::vector<Item>& items, const std::vector<Item>& more) {
  items.insert(items.end(), more.begin(), more.end());
}

}  // namespace

TrialRecorder::TrialRecorder(const Batch& batch, const ProbeWeights& planted, TokenLoss loss,
                             std::optional<double> tolerance,
                             const std::optional<LoopOptions>& updating)
    : batch_(batch),
      planted_(planted),
      loss_(std::move(loss)),
      tolerance_(tolerance),
      clipping_declared_(updating && updating->clipping),
      finder_(batch) {
  if (updating) changes_.emplace(batch, planted, loss_, *updating, tolerance);
}

void TrialRecorder::forward(std::span<const int64_t> ids) {
  if (open_.embedding) close_update();
  open_.passes.emplace_back(ids.begin(), ids.end());
}

void TrialRecorder::begin_backward(const Matrices& sample) {
  gradient_seen(sample);
  stepped_in_backward_ = false;
}

void TrialRecorder::end_backward(const Matrices& sample) {
  head_gradient_.see(sample.head, condition_.stored);
  const Kind change = embedding_gradient_.see(sample.embedding, condition_.stored).kind;
  if (change == Kind::cleared) zero_grad();
  // A pass may be for another model, or may only return a gradient, as torch.autograd.grad does.
  if (change == Kind::none || change == Kind::cleared || stepped_in_backward_) return;
  unapplied_ = true;
  open_.clipped_by = 1;
  if (open_.clip_can_act && !clipping_declared_) open_.findings = {reading_cause::clipped_early()};
  if (std::exchange(stale_, false) && !updates_.empty()) {
    const std::vector<int> earlier = weighted_sequences(updates_.back().reading);
    if (!earlier.empty()) open_.findings.push_back(update_cause::stale_gradient(earlier));
  }
}

void TrialRecorder::gradient_seen(const Matrices& sample) {
  head_gradient_.see(sample.head, condition_.stored);
  const Kind change = embedding_gradient_.see(sample.embedding, condition_.stored).kind;
  if (change == Kind::cleared) zero_grad();
  // The step has set the gradient by hand, from the forward passes since the last update.
  if (change == Kind::other && !open_.embedding && !open_.passes.empty()) {
    unapplied_ = true;
    stale_ = false;
  }
}

void TrialRecorder::clip(double factor, bool can_act) {
  open_.clipped_by *= factor;
  open_.clip_can_act |= can_act;
}

void TrialRecorder::zero_grad() { stale_ = false; }

void TrialRecorder::step(const std::optional<ParameterStep>& embedding,
                         const std::optional<ParameterStep>& head,
                         const ProbeCondition& condition) {
  if (open_.embedding && (embedding || (head && open_.head))) close_update();
  condition_ = condition;
  if (embedding) {
    unapplied_ = false;
    stepped_in_backward_ = true;
    stale_ = embedding_gradient_.has_gradient();
  }
  if (changes_) return step_with_update(embedding, head);
  if (!open_.unreadable) open_.unreadable = why_unreadable(condition);
  if (embedding) open_.embedding = unclipped(embedding->gradient, false);
  if (head) open_.head = unclipped(head->gradient, condition.head_trainable);
}

void TrialRecorder::step_with_update(const std::optional<ParameterStep>& embedding,
                                     const std::optional<ParameterStep>& head) {
  for (const auto& parameter : {embedding, head}) {
    if (parameter && parameter->momentum) changes_->refuse(update_cause::momentum());
    if (parameter && parameter->adaptive) changes_->refuse(update_cause::not_sgd());
  }
  if (embedding) open_.embedding_rate = embedding->rate;
  if (head) open_.head_rate = head->rate;
  if (const auto rate = open_.embedding_rate) {
    changes_->saw_rates({*rate, open_.head_rate.value_or(*rate)});
  }
  if (!embedding) return;
  if (std::exchange(open_.clipped_by, 1) != 1 && !clipping_declared_) {
    changes_->refuse(update_cause::clipped());
  }
  const std::vector<double> of_head =
      head ? unclipped(head->gradient, condition_.head_trainable) : std::vector<double>();
  if (changes_->saw_step({embedding->gradient, of_head}, conditions())) open_ = {};
}

void TrialRecorder::check_probe(const ProbeCondition& condition) {
  condition_ = condition;
  if (condition.replaced && !condition.tied) {
    changes_->refuse(update_cause::replaced_parameters());
  } else if (const auto why = why_unreadable(condition)) {
    changes_->refuse(*why);
  }
}

void TrialRecorder::weights_moved(const Matrices& weights, const ProbeCondition& condition) {
  condition_ = condition;
  if (condition.noisy) changes_->refuse(reading_cause::noisy_hidden_state());
  if (!changes_->saw_change(weights, conditions(), open_.findings)) return;
  open_ = {};
  unapplied_ = false;
}

void TrialRecorder::end(const Matrices& gradient, const ProbeCondition& condition,
                        bool was_given_optimizer) {
  if (open_.embedding) close_update();
  condition_ = condition;
  if (changes_) {
    if (condition.replaced) check_probe(condition);
    return;
  }
  if (!updates_.empty()) {
    Reading& last = updates_.back().reading;
    if (unapplied_) last.findings.push_back(reading_cause::gradient_never_applied());
    // An optimizer that was not seen has run after the one that was handed out.
    if (was_given_optimizer && !condition.as_planted) {
      last = without_reading(last, reading_cause::weights_changed());
    }
    return;
  }
  open_.unreadable = open_.head ? reading_cause::frozen_embedding() : why_unreadable(condition);
  open_.embedding = unclipped(gradient.embedding, false);
  open_.head = unclipped(gradient.head, condition.head_trainable);
  close_update();
  last_gradient_ = std::move(updates_.back());
  updates_.clear();
  if (was_given_optimizer && !last_gradient_->reading.no_reading) {
    last_gradient_->reading.findings.push_back(reading_cause::gradient_never_applied());
  }
}

TrialResult TrialRecorder::result() const {
  if (last_gradient_) return *last_gradient_;
  TrialResult all;
  std::vector<Reading> readings;
  for (const TrialResult& update : updates_) {
    readings.push_back(update.reading);
    append(all.passes, update.passes);
  }
  all.reading = as_one_update(readings);
  return all;
}

Reading TrialRecorder::read(const Matrices& gradient, const ProbeCondition& condition) const {
  Reading reading = read_gradients(
      batch_, planted_, loss_,
      {gradient.embedding, gradient.head, condition.stored, condition.coarsest, tolerance_});
  if (finder_.complete() && !open_.passes.empty()) {
    auto& passes = reading.split.emplace_back();
    for (const auto& ids : open_.passes) {
      passes.push_back(finder_.find(ids));
      reading.pass_positions.push_back(ids.size());
    }
  }
  append(reading.notes, condition.notes);
  append(reading.blind_spots, condition.blind_spots);
  reading.versions.insert(condition.versions.begin(), condition.versions.end());
  return reading;
}

Conditions TrialRecorder::conditions() const {
  return {read({}, condition_), condition_.stored, condition_.head_trainable,
          !condition_.head_as_planted};
}

std::vector<double> TrialRecorder::unclipped(std::span<const double> gradient,
                                             bool zeros_if_missing) const {
  std::vector<double> values(gradient.begin(), gradient.end());
  for (double& value : values) value /= open_.clipped_by;
  if (zeros_if_missing) values.resize(static_cast<size_t>(planted_.vocab) * planted_.hidden);
  return values;
}

void TrialRecorder::close_update() {
  if (!open_.head) open_.head.emplace();
  Reading reading = open_.unreadable ? without_reading(read({}, condition_), *open_.unreadable)
                                     : read({*open_.embedding, *open_.head}, condition_);
  if (open_.head->empty()) reading.blind_spots.emplace_back("the frozen head's gradient");
  if (open_.clipped_by != 1) {
    reading.notes.push_back(
        text("Clipping scaled the gradient by ", rounded(open_.clipped_by), "; this was undone."));
  }
  append(reading.findings, open_.findings);
  updates_.push_back({std::move(reading), std::move(open_.passes)});
  open_ = {};
}

}  // namespace xray::detail
