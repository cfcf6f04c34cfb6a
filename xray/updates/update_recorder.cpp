#include "xray/updates/update_recorder.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "xray/readout/readout.hpp"
#include "xray/report/reading_causes.hpp"
#include "xray/report/select_sequences.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"
#include "xray/updates/update_causes.hpp"
#include "xray/verdict/comparison.hpp"

namespace xray::detail {
namespace {

/// Makes the gradient's norm about 1,400 / √N.
constexpr double kShrinkForClipping = 0x1p-10;
/// The cosine between an id's gradient and its update stays above this under rounding, and falls
/// below it under an adaptive optimizer.
constexpr double kLeastSgdCosine = 0.9;

void add_to(std::vector<double>& sum, std::span<const double> values) {
  if (values.empty()) return;
  sum.resize(values.size());
  std::ranges::transform(sum, values, sum.begin(), std::plus());
}

/// Whether the update holds a fraction of the previous one beside its own gradient.
bool has_momentum(const UpdateRecord& record, const Weights& previous) {
  const Reading& gradient = record.gradient();
  if (previous.empty() || gradient.no_reading || record.applied.no_reading) return false;
  // Sequences that are in the update but not in its gradient show momentum most clearly.
  std::vector<int> rows = without(weighted_sequences(record.applied), weighted_sequences(gradient));
  if (rows.empty()) rows = record.sequences;
  Reading rest = record.applied;
  Weights before = times(previous, 0);
  rest.weights = before;
  for (const int i : rows) {
    std::ranges::transform(record.applied.weights[i], gradient.weights[i], rest.weights[i].begin(),
                           std::minus());
    before[i] = previous[i];
  }
  const Comparison comparison(rest, 4 * rest.tolerance);
  const double share = comparison.scale_of(before);
  const double margin = 4 * facts(rest.precision).tolerance;
  return share > margin && share < 1 - margin && comparison.against(before, share).fits;
}

/// The first change of the weights that no gradient explains. A loop that makes one, by loading or
/// averaging weights, may have mixed such changes into its other updates too.
const UpdateRecord* first_without_gradient(const std::vector<UpdateRecord>& records) {
  for (const UpdateRecord& record : records) {
    const auto& why = record.applied.no_reading;
    if (why && why->id == reading_cause::weights_changed().id) return &record;
  }
  return nullptr;
}

/// The sum of one reading of each update. The caller reports that there were several.
Reading sum_of(const std::vector<UpdateRecord>& records,
               const Reading& (*part)(const UpdateRecord&)) {
  std::vector<Reading> readings;
  readings.reserve(records.size());
  for (const UpdateRecord& record : records) readings.push_back(part(record));
  Reading sum = as_one_update(readings);
  sum.findings.erase(sum.findings.begin());
  return sum;
}

}  // namespace

void require_loop_options(std::string_view operation, const LoopOptions& options) {
  require(!options.lr || (*options.lr > 0 && std::isfinite(*options.lr)), operation,
          ": lr must be finite and above 0, but is ", options.lr.value_or(0),
          ". Give the learning rate of the loop's own SGD.");
}

std::optional<double> shrink_for(const LoopOptions& options) {
  return options.clipping ? std::optional(kShrinkForClipping) : std::nullopt;
}

UpdateRecorder::UpdateRecorder(const Batch& batch, const ProbeWeights& planted, TokenLoss loss,
                               const LoopOptions& options, std::optional<double> tolerance)
    : batch_(batch),
      planted_(planted),
      loss_(std::move(loss)),
      options_(options),
      tolerance_(tolerance),
      weights_(batch, planted) {}

void UpdateRecorder::saw_backward(const Matrices& gradient) {
  add_to(open_.embedding, gradient.embedding);
  add_to(open_.head, gradient.head);
  if (gradient.embedding.empty()) return;
  ++open_.backward_passes;
  if (open_.first_norm == 0) {
    open_.first_norm = std::sqrt(std::transform_reduce(
        open_.embedding.begin(), open_.embedding.end(), open_.embedding.begin(), 0.0));
  }
}

bool UpdateRecorder::saw_step(const Matrices& gradient, const Conditions& conditions) {
  Reading handed = read_gradient(gradient, conditions);
  if (handed.no_reading && open_.backward_passes == 0) return false;
  open_.handed = std::move(handed);
  ++open_.steps;
  if (!open_.rates || open_.rates->embedding != 0) return false;
  // A step at rate 0 changes no weight, so saw_change would never be told of it.
  UpdateRecord record = open_record(conditions);
  record.applied = without_reading(record.applied, update_cause::zero_rate());
  close(std::move(record));
  return true;
}

bool UpdateRecorder::saw_change(const Matrices& now, const Conditions& conditions,
                                std::vector<Cause> findings) {
  const double declared = options_.lr.value_or(1);
  Rates rates = open_.rates.value_or(Rates{declared, declared});
  if (!conditions.head_trainable || rates.head == 0) rates.head.reset();
  const auto change = weights_.take(now, rates, conditions.stored);
  if (!change) return false;
  UpdateRecord record = open_record(conditions);
  read_change(*change, conditions, record);
  record.applied.findings = std::move(findings);
  close(std::move(record));
  return true;
}

void UpdateRecorder::set_handling(size_t update, const GradientHandling& handling) {
  UpdateRecord& record = records_.at(update);
  record.applied.handling = handling;
  if (record.handed) record.handed->handling = handling;
}

Reading UpdateRecorder::read(const Matrices& gradient, const Conditions& conditions,
                             Precision type) const {
  // Values that passed through float32 get its tolerance. Those of a half type get theirs only if
  // the user declared that type, since an undeclared one is a fault.
  const Precision stored = std::max(conditions.stored, std::min(type, Precision::float32));
  Reading reading = read_gradients(
      batch_, planted_, loss_,
      {gradient.embedding, gradient.head, stored, conditions.like.precision, tolerance_});
  const Reading& like = conditions.like;
  reading.split = like.split;
  reading.pass_positions = like.pass_positions;
  reading.versions.insert(like.versions.begin(), like.versions.end());
  reading.notes.insert(reading.notes.end(), like.notes.begin(), like.notes.end());
  reading.blind_spots.insert(reading.blind_spots.end(), like.blind_spots.begin(),
                             like.blind_spots.end());
  reading.shape_only = options_.clipping;
  return reading;
}

Reading UpdateRecorder::read_gradient(const Matrices& gradient,
                                      const Conditions& conditions) const {
  return read(gradient, conditions, type_of_values(gradient.embedding));
}

UpdateRecord UpdateRecorder::open_record(const Conditions& conditions) const {
  UpdateRecord record{.sequences = std::vector<int>(batch_.targets.size()),
                      .backward = read_gradient({open_.embedding, open_.head}, conditions),
                      // An optimizer that accumulates over its steps is never handed the sum.
                      .handed = open_.steps == 1 ? open_.handed : std::nullopt,
                      .applied = read({}, conditions, conditions.stored),
                      .backward_passes = open_.backward_passes,
                      .in_backward = open_.in_backward,
                      .rate_seen = open_.rates.has_value()};
  std::iota(record.sequences.begin(), record.sequences.end(), 0);
  return record;
}

void UpdateRecorder::read_change(const WeightChange& change, const Conditions& conditions,
                                 UpdateRecord& record) {
  Reading& applied = record.applied =
      read({change.embedding, change.head}, conditions, change.type);
  for (double& rounding : applied.rounding) rounding += change.noise;
  applied.undone_factor = open_.rates ? open_.rates->embedding : options_.lr.value_or(1);
  if (is_half(change.type)) record.half_type = change.type;

  const Reading& gradient = record.gradient();
  double largest = 0;
  for (const auto& row : applied.weights) {
    for (const double weight : row) largest = std::max(largest, std::abs(weight));
  }
  if (change.head.empty() || !(change.head_noise < largest / 10)) {
    applied.blind_spots.emplace_back("the head's update");
  }
  if (record.backward_passes > 1 && applied.shape_only) {
    applied.blind_spots.push_back(
        text("clipping inside accumulation to a norm above ", rounded(open_.first_norm, 2)));
  }
  if (record.backward_passes > 1 && record.half_type) {
    applied.blind_spots.emplace_back(
        "late micro-batches that a half-precision sum loses in parameters that all tokens share");
  }

  for (Cause& residual : applied.residual_causes) {
    if (residual.id == "head-gradient" && is_pure(gradient)) residual = update_cause::head_update();
  }

  // Momentum is easiest to recognise in the second update, so that answer is kept for later ones.
  momentum_ = momentum_ || has_momentum(record, previous_);
  const bool bent_by_update = is_pure(gradient) && !applied.no_reading && !is_pure(applied);
  const bool clipped_by_value = applied.shape_only && is_pure(record.backward) &&
                                !is_pure(applied) &&
                                applied.min_cos < 1 - facts(Precision::bfloat16).roundoff;
  std::optional<Cause> why;
  if (open_.unreadable) {
    why = open_.unreadable;
  } else if (gradient.no_reading && record.backward_passes == 0) {
    why = update_cause::changed_without_gradient();
  } else if (is_pure(gradient) &&
             change.underflow > applied.tolerance / 4 * mean_size(gradient.weights)) {
    why = update_cause::underflow();
  } else if (bent_by_update && change.noise > applied.tolerance * mean_size(applied.weights)) {
    why = update_cause::copy_too_coarse();
  } else if (clipped_by_value || (bent_by_update && applied.min_cos < kLeastSgdCosine)) {
    why = update_cause::not_sgd();
  } else if (!open_.rates && !options_.lr && !applied.shape_only) {
    why = update_cause::unknown_rate();
  } else if (momentum_) {
    why = update_cause::momentum();
  }
  if (why) applied = without_reading(applied, *why);
}

void UpdateRecorder::close(UpdateRecord record) {
  if (!record.applied.no_reading) previous_ = record.applied.weights;
  records_.push_back(std::move(record));
  open_ = {};
}

Cause UpdateRecorder::why_no_update(const Reading& gradient, const Conditions& conditions) const {
  // If only the head has moved, "weights-changed" is a symptom of the frozen embedding.
  const bool explained =
      open_.unreadable && open_.unreadable->id != reading_cause::weights_changed().id;
  if (conditions.head_changed && !explained) return reading_cause::frozen_embedding();
  if (open_.unreadable) return *open_.unreadable;
  return gradient.no_reading ? *gradient.no_reading : update_cause::no_update();
}

Update UpdateRecorder::update(const Conditions& conditions, bool unapplied) {
  if (records_.empty()) {
    UpdateRecord record = open_record(conditions);
    const Cause why = why_no_update(record.gradient(), conditions);
    record.applied = without_reading(record.applied, why);
    if (why.id == update_cause::no_update().id && open_.steps == 0) {
      record.applied.findings = {reading_cause::gradient_never_applied()};
    }
    return make_update(std::move(record));
  }
  if (const UpdateRecord* record = first_without_gradient(records_)) return make_update(*record);
  UpdateRecord sum = records_[0];
  if (records_.size() > 1) {
    using Record = const UpdateRecord&;
    sum.backward = sum_of(records_, [](Record r) -> const Reading& { return r.backward; });
    sum.applied = sum_of(records_, [](Record r) -> const Reading& { return r.applied; });
    if (sum.handed) {
      sum.handed = sum_of(records_, [](Record r) -> const Reading& { return r.gradient(); });
    }
    sum.surplus = sum.in_backward ? update_cause::optimizer_in_backward(records_.size())
                                  : reading_cause::several_updates(records_.size());
  } else if (unapplied || !without(weighted_sequences(open_record(conditions).backward),
                                   weighted_sequences(sum.applied))
                               .empty()) {
    sum.surplus = reading_cause::gradient_never_applied();
  }
  if (sum.surplus) sum.applied.findings.insert(sum.applied.findings.begin(), *sum.surplus);
  return make_update(std::move(sum));
}

Epoch UpdateRecorder::epoch(const Conditions& conditions, bool unapplied) {
  const UpdateRecord rest = open_record(conditions);
  EpochRecord epoch{
      .blank = rest.applied, .leftover = weighted_sequences(rest.backward), .unapplied = unapplied};
  epoch.blank.no_reading.reset();
  epoch.blank.min_cos = 1;
  epoch.blank.weights = blank_reading(batch_).weights;
  epoch.blank.split.clear();
  epoch.blank.pass_positions.clear();
  if (records_.empty() && (epoch.leftover.empty() || open_.unreadable || conditions.head_changed)) {
    epoch.no_reading = why_no_update(rest.gradient(), conditions);
  }
  if (const UpdateRecord* record = first_without_gradient(records_))
    epoch.no_reading = record->applied.no_reading;
  for (UpdateRecord& record : records_) epoch.updates.push_back(make_update(std::move(record)));
  return Epoch(std::make_shared<const EpochRecord>(std::move(epoch)));
}

}  // namespace xray::detail
