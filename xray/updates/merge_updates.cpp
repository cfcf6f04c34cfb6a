#include "xray/updates/merge_updates.hpp"

#include <numeric>

#include "xray/ranks/merge_ranks.hpp"
#include "xray/report/json.hpp"
#include "xray/updates/update_causes.hpp"
#include "xray/updates/update_record.hpp"

namespace xray::detail {

std::string update_part(const Update& update, const Batch& batch) {
  const UpdateRecord& record = update.record();
  nlohmann::json part = {{"applied", rank_part(record.applied, batch)}};
  if (record.handed) part["handed"] = rank_part(*record.handed, batch);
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

}  // namespace xray::detail
