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
/// Rounding turns an id's gradient by less than this cosine, and an adaptive optimizer by more.
constexpr double kTurned = 0.9;

bool is_pure(const Reading& reading) {
  return !reading.no_reading && reading.residual <= reading.tolerance;
}

void add_to(std::vector<double>& sum, std::span<const double> values) {
  if (values.empty()) return;
  sum.resize(values.size());
  std::ranges::transform(sum, values, sum.begin(), std::plus());
}

/// Whether the update holds a fraction of the previous one beside its own gradient.
bool has_momentum(const UpdateRecord& record, const Weights& previous) {
  const Reading& gradient = record.gradient();
  if (previous.empty() || gradient.no_reading || record.applied.no_reading) return false;
  // Where there are sequences that only the update has, they show it under any normaliser.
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

/// Keeps the rows of `members`, which are among the record's sequences.
void restrict_to(UpdateRecord& record, const std::vector<int>& members) {
  std::vector<int> rows;
  int targets = 0;
  for (const int i : members) {
    rows.push_back(std::ranges::lower_bound(record.sequences, i) - record.sequences.begin());
    targets += record.applied.targets[rows.back()];
  }
  if (targets == 0) return;
  record.sequences = members;
  record.backward = only_sequences(record.backward, rows);
  record.applied = only_sequences(record.applied, rows);
  if (record.handed) record.handed = only_sequences(*record.handed, rows);
}

/// A forward pass that no backward pass follows, as for an evaluation, is no part of an update.
std::vector<int> members_of(const UpdateRecord& record) {
  std::vector<int> members =
      either(weighted_sequences(record.applied),
             either(weighted_sequences(record.backward), weighted_sequences(record.gradient())));
  if (record.backward.split.empty()) return members;
  for (const auto& pass : record.backward.split[0]) {
    const auto is_member = [&](int i) { return std::ranges::binary_search(members, i); };
    if (is_pure(record.backward) && std::ranges::none_of(pass, is_member)) continue;
    for (const int i : pass) members = either(members, {i});
  }
  return members;
}

/// Sequences that were backpropagated in vain, and that a later update trains, were put off, as
/// after a skipped step. The count of how often each is trained decides on those, and on an
/// earlier epoch's leftover.
void drop_postponed(std::vector<UpdateRecord>& records, const std::vector<int>& leftover) {
  std::vector<int> later = leftover;
  for (auto record = records.rbegin(); record != records.rend(); ++record) {
    const std::vector<int> trained = record->among_all(weighted_sequences(record->applied));
    const std::vector<int> lost = without(record->sequences, trained);
    if (!trained.empty() && !lost.empty()) {
      restrict_to(*record, either(trained, without(lost, later)));
    }
    later = either(later, trained);
  }
}

/// After a change that no gradient explains, the other changes may not be whole updates either.
const UpdateRecord* first_tampered(const std::vector<UpdateRecord>& records) {
  for (const UpdateRecord& record : records) {
    const auto& why = record.applied.no_reading;
    if (why && why->id == reading_cause::weights_changed().id) return &record;
  }
  return nullptr;
}

/// The sum of several readings, with every finding of its parts and none of its own.
Reading sum_of(const std::vector<UpdateRecord>& records,
               const Reading& (*part)(const UpdateRecord&)) {
  std::vector<Reading> readings;
  readings.reserve(records.size());
  for (const UpdateRecord& record : records) readings.push_back(part(record));
  Reading sum = as_one_update(readings);
  if (readings.size() > 1) sum.findings.pop_back();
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
                               Settings settings)
    : batch_(batch),
      planted_(planted),
      loss_(std::move(loss)),
      settings_(settings),
      finder_(batch),
      weights_(batch, planted) {}

void UpdateRecorder::saw_forward(std::span<const int64_t> ids) {
  open_.passes.push_back(finder_.find(ids));
  open_.pass_positions.push_back(ids.size());
}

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

void UpdateRecorder::saw_step(const Matrices& gradient, const Conditions& conditions) {
  Reading handed = read_gradient(gradient, conditions);
  if (handed.no_reading && open_.backward_passes == 0) return;
  open_.handed = std::move(handed);
  ++open_.steps;
  // This step will change nothing, so it would go unnoticed.
  if (open_.rates && open_.rates->embedding == 0) {
    UpdateRecord record = open_record(conditions);
    record.applied = without_reading(record.applied, update_cause::zero_rate());
    close(std::move(record));
  }
}

void UpdateRecorder::saw_change(const Matrices& now, const Conditions& conditions) {
  const double declared = settings_.options.lr.value_or(1);
  Rates rates = open_.rates.value_or(Rates{declared, declared});
  if (!conditions.head_trainable || rates.head == 0) rates.head.reset();
  if (const auto change = weights_.take(now, rates, conditions.stored)) {
    UpdateRecord record = open_record(conditions);
    read_change(*change, conditions, record);
    close(std::move(record));
  }
}

Reading UpdateRecorder::read(const Matrices& gradient, const Conditions& conditions,
                             Precision type) const {
  // Numbers that went through float32 are as right as float32 can be. Half types must be declared.
  const Precision stored = std::max(conditions.stored, std::min(type, Precision::float32));
  Reading reading = read_gradients(
      batch_, planted_, loss_,
      {gradient.embedding, gradient.head, stored, conditions.like.precision, settings_.tolerance});
  if (finder_.complete() && !open_.passes.empty()) {
    reading.split = {open_.passes};
    reading.pass_positions = open_.pass_positions;
  }
  const Reading& like = conditions.like;
  reading.versions.insert(like.versions.begin(), like.versions.end());
  reading.notes.insert(reading.notes.end(), like.notes.begin(), like.notes.end());
  reading.blind_spots.insert(reading.blind_spots.end(), like.blind_spots.begin(),
                             like.blind_spots.end());
  reading.shape_only = settings_.options.clipping;
  return reading;
}

Reading UpdateRecorder::read_gradient(const Matrices& gradient,
                                      const Conditions& conditions) const {
  return read(gradient, conditions, type_of_values(gradient.embedding));
}

UpdateRecord UpdateRecorder::open_record(const Conditions& conditions) const {
  UpdateRecord record{.sequences = std::vector<int>(batch_.targets.size()),
                      .backward = read_gradient({open_.embedding, open_.head}, conditions),
                      // An optimizer that takes several steps to one update sums them itself.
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
  applied.undone_factor = open_.rates ? open_.rates->embedding : settings_.options.lr.value_or(1);
  if (is_half(change.type)) record.half_type = change.type;

  const Reading& gradient = record.gradient();
  double largest = 0;
  for (const auto& row : applied.weights) {
    for (const double weight : row) largest = std::max(largest, std::abs(weight));
  }
  if (change.head.empty() || !(change.head_noise < largest / 10)) {
    applied.blind_spots.emplace_back("the head's update");
  }
  if (record.backward_passes > 1) {
    applied.blind_spots.push_back(
        applied.shape_only
            ? text("clipping inside accumulation to a norm above ", rounded(open_.first_norm, 2))
            : "clipping inside accumulation, which acts only with the option clipping");
  }
  if (record.backward_passes > 1 && record.half_type) {
    applied.blind_spots.emplace_back(
        "late micro-batches that a half-precision sum loses in parameters that all tokens share");
  }

  for (Cause& residual : applied.residual_causes) {
    if (residual.id == "head-gradient" && is_pure(gradient)) residual = update_cause::head_update();
  }

  // Once seen, momentum is in every later update, where nothing is left to recognise it by.
  momentum_ = momentum_ || has_momentum(record, previous_);
  const bool spoilt_here = is_pure(gradient) && !applied.no_reading && !is_pure(applied);
  const bool clipped_by_value = applied.shape_only && is_pure(record.backward) &&
                                !is_pure(applied) &&
                                applied.min_cos < 1 - facts(Precision::bfloat16).roundoff;
  std::optional<Cause> why;
  if (open_.spoilt) {
    why = open_.spoilt;
  } else if (gradient.no_reading && record.backward_passes == 0) {
    why = update_cause::changed_without_gradient();
  } else if (is_pure(gradient) &&
             change.underflow > applied.tolerance / 4 * mean_size(gradient.weights)) {
    why = update_cause::underflow();
  } else if (spoilt_here && change.noise > applied.tolerance * mean_size(applied.weights)) {
    why = update_cause::copy_too_coarse();
  } else if (clipped_by_value || (spoilt_here && applied.min_cos < kTurned)) {
    why = update_cause::not_sgd();
  } else if (!open_.rates && !settings_.options.lr && !applied.shape_only) {
    why = update_cause::unknown_rate();
  } else if (momentum_) {
    why = update_cause::momentum();
  }
  if (why) applied = without_reading(applied, *why);
}

void UpdateRecorder::close(UpdateRecord record) {
  record.applied.findings = open_.findings;
  if (!record.applied.no_reading) previous_ = record.applied.weights;
  if (!settings_.one_update) restrict_to(record, members_of(record));
  records_.push_back(std::move(record));
  open_ = {};
}

Cause UpdateRecorder::why_no_update(const Reading& gradient, const Conditions& conditions) const {
  // A head that moves alone also trips the check that the weights are as planted.
  const bool explained = open_.spoilt && open_.spoilt->id != reading_cause::weights_changed().id;
  if (conditions.head_changed && !explained) return reading_cause::frozen_embedding();
  if (open_.spoilt) return *open_.spoilt;
  return gradient.no_reading ? *gradient.no_reading : update_cause::no_update();
}

Update UpdateRecorder::update(const Conditions& conditions) {
  if (records_.empty()) {
    UpdateRecord record = open_record(conditions);
    const Cause why = why_no_update(record.gradient(), conditions);
    record.applied = without_reading(record.applied, why);
    if (why.id == update_cause::no_update().id && open_.steps == 0) {
      record.applied.findings = {reading_cause::gradient_never_applied()};
    }
    return make_update(std::move(record));
  }
  if (const UpdateRecord* record = first_tampered(records_)) return make_update(*record);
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
  } else if (!without(weighted_sequences(open_record(conditions).backward),
                      weighted_sequences(sum.applied))
                  .empty()) {
    sum.surplus = reading_cause::gradient_never_applied();
  }
  if (sum.surplus) sum.applied.findings.insert(sum.applied.findings.begin(), *sum.surplus);
  return make_update(std::move(sum));
}

Epoch UpdateRecorder::epoch(const Conditions& conditions) {
  const UpdateRecord rest = open_record(conditions);
  EpochRecord epoch{.blank = rest.applied, .leftover = weighted_sequences(rest.backward)};
  epoch.blank.no_reading.reset();
  epoch.blank.min_cos = 1;
  epoch.blank.weights = blank_reading(batch_).weights;
  epoch.blank.split.clear();
  epoch.blank.pass_positions.clear();
  if (records_.empty() && (epoch.leftover.empty() || open_.spoilt || conditions.head_changed)) {
    epoch.no_reading = why_no_update(rest.gradient(), conditions);
  }
  if (const UpdateRecord* record = first_tampered(records_))
    epoch.no_reading = record->applied.no_reading;
  drop_postponed(records_, epoch.leftover);
  for (UpdateRecord& record : records_) epoch.updates.push_back(make_update(std::move(record)));
  return Epoch(std::make_shared<const EpochRecord>(std::move(epoch)));
}

}  // namespace xray::detail
