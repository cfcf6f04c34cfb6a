#include "xray/updates/merge_updates.hpp"

#include <numeric>

#include "xray/ranks/merge_ranks.hpp"
#include "xray/report/json.hpp"
#include "xray/report/select_sequences.hpp"
#include "xray/updates/update_causes.hpp"
#include "xray/updates/update_record.hpp"

namespace xray::detail {

std::string update_part(const Update& update, const Batch& batch) {
  const UpdateRecord& record = update.record();
  nlohmann::json part = {{"applied", rank_part(record.applied, batch)}};
  if (record.handed) part["handed"] = rank_part(*record.handed, batch);
  part["backwardPasses"] = record.backward_passes;
  if (record.surplus) part["surplus"] = *record.surplus;
  return dump(part);
}

Update merge_updates(std::string_view operation, const std::vector<std::string>& parts) {
  UpdateRecord record;
  std::vector<std::string> applied, handed;
  for (const std::string& packed : parts) {
    const nlohmann::json part = nlohmann::json::parse(packed);
    applied.push_back(part.at("applied"));
    if (part.contains("handed")) handed.push_back(part["handed"]);
    record.backward_passes = std::max<int>(record.backward_passes, part.at("backwardPasses"));
    if (part.contains("surplus")) record.surplus = part["surplus"].get<Cause>();
  }
  record.applied = merge_ranks(operation, applied).reading();
  record.rate_seen = handed.size() == parts.size();
  if (record.rate_seen) record.handed = merge_ranks(operation, handed).reading();
  record.backward = without_reading(record.applied, update_cause::not_reduced_yet());
  record.backward.findings.clear();
  record.sequences.resize(record.applied.targets.size());
  std::iota(record.sequences.begin(), record.sequences.end(), 0);
  return make_update(std::move(record));
}

std::string epoch_part(const Epoch& epoch, const Batch& batch) {
  const EpochRecord& record = epoch.record();
  nlohmann::json part = {{"blank", rank_part(record.blank, batch)},
                         {"updates", nlohmann::json::array()},
                         {"leftover", record.leftover},
                         {"unapplied", record.unapplied}};
  for (const Update& update : record.updates) part["updates"].push_back(update_part(update, batch));
  if (record.no_reading) part["noReading"] = *record.no_reading;
  return dump(part);
}

Epoch merge_epochs(std::string_view operation, const std::vector<std::string>& parts) {
  EpochRecord epoch;
  std::vector<std::string> blanks;
  std::vector<std::vector<std::string>> updates;
  for (const std::string& packed : parts) {
    const nlohmann::json part = nlohmann::json::parse(packed);
    blanks.push_back(part.at("blank"));
    updates.resize(std::max(updates.size(), part.at("updates").size()));
    for (size_t u = 0; u < part["updates"].size(); ++u) updates[u].push_back(part["updates"][u]);
    epoch.leftover = either(epoch.leftover, part.at("leftover"));
    epoch.unapplied |= part.at("unapplied").get<bool>();
    if (part.contains("noReading")) epoch.no_reading = part["noReading"].get<Cause>();
  }
  epoch.blank = merge_ranks(operation, blanks).reading();
  for (const auto& of_ranks : updates) {
    UpdateRecord record = merge_updates(operation, of_ranks).record();
    if (of_ranks.size() < parts.size()) record.applied.findings = {update_cause::uneven_ranks()};
    epoch.updates.push_back(make_update(std::move(record)));
  }
  return Epoch(std::make_shared<const EpochRecord>(std::move(epoch)));
}

}  // namespace xray::detail
