#include <algorithm>
#include <array>

#include "xray/report/select_sequences.hpp"
#include "xray/updates/update_record.hpp"
#include "xray/verdict/comparison.hpp"

namespace xray {
namespace detail {
namespace {

/// How often each row is in the update. A row that was fed more often than the others counts that
/// often, unless the weights show that its copies were masked or its first try discarded.
std::vector<int> copies_in(const Reading& applied) {
  std::vector<int> fed(applied.targets.size());
  for (const auto& rank : applied.split) {
    for (const auto& pass : rank) {
      for (const int i : pass) ++fed[i];
    }
  }
  const std::vector<int> trained = weighted_sequences(applied);
  std::vector<int> copies(fed.size());
  if (trained.empty()) return copies;
  const Reading part = only_sequences(applied, trained);
  const Comparison comparison(part, part.tolerance);
  const auto has_shape = [&](const Weights& weights) {
    return comparison.against(weights, comparison.scale_of(weights)).fits;
  };
  const bool even = has_shape(intended::token_mean(part.targets)) ||
                    has_shape(intended::sequence_mean(part.targets));
  const int least = std::max(1, fed[std::ranges::min(trained, {}, [&](int i) { return fed[i]; })]);
  for (const int i : trained) copies[i] = even ? 1 : std::max(1, (fed[i] + least - 1) / least);
  return copies;
}

}  // namespace

Update make_update(UpdateRecord record) {
  return Update(std::make_shared<const UpdateRecord>(std::move(record)));
}

}  // namespace detail

Lengths default_epoch_lengths() {
  // The period is prime too, so that no two windows hold the same lengths.
  constexpr std::array kPattern{3, 2, 4, 9, 2, 3, 2, 5, 2, 3, 6};
  std::vector<int> lengths(97);
  for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = kPattern[i % kPattern.size()];
  return lengths;
}

Update::Update(std::shared_ptr<const detail::UpdateRecord> record) : record_(std::move(record)) {}

const std::vector<int>& Update::sequences() const { return record_->sequences; }
Report Update::gradient() const { return Report({record_, &record_->gradient()}); }
bool Update::optimizer_seen() const { return record_->handed.has_value(); }
Report Update::applied() const { return Report({record_, &record_->applied}); }

Epoch::Epoch(std::shared_ptr<const detail::EpochRecord> record) : record_(std::move(record)) {}

const std::vector<Update>& Epoch::updates() const { return record_->updates; }

std::vector<int> Epoch::times_trained() const {
  std::vector<int> times(record_->blank.targets.size());
  for (const Update& update : updates()) {
    const std::vector<int> copies = detail::copies_in(update.record().applied);
    for (size_t row = 0; row < copies.size(); ++row) times[update.sequences()[row]] += copies[row];
  }
  return times;
}

}  // namespace xray
