// Decides which sequences belong to each update of an epoch.
#include <algorithm>

#include "xray/report/select_sequences.hpp"
#include "xray/updates/update_record.hpp"

namespace xray::detail {
namespace {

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
  for (const auto& rank : record.backward.split)
    for (const auto& pass : rank) {
      const auto is_member = [&](int i) { return std::ranges::binary_search(members, i); };
      if (is_pure(record.backward) && std::ranges::none_of(pass, is_member)) continue;
      for (const int i : pass) members = either(members, {i});
    }
  return members;
}

/// A sequence can run backward for one update and be trained only by a later one, as after a
/// skipped step. It then belongs to the later update alone. The same holds for `leftover`, which
/// the check of how often each sequence is trained reports.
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

}  // namespace

Epoch with_own_rows(const Epoch& whole) {
  EpochRecord epoch = whole.record();
  std::vector<UpdateRecord> records;
  for (const Update& update : whole.updates()) {
    UpdateRecord& record = records.emplace_back(update.record());
    restrict_to(record, members_of(record));
  }
  drop_postponed(records, epoch.leftover);
  epoch.updates.clear();
  for (UpdateRecord& record : records) epoch.updates.push_back(make_update(std::move(record)));
  return Epoch(std::make_shared<const EpochRecord>(std::move(epoch)));
}

}  // namespace xray::detail
