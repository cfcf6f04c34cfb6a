// The JSON of the values that reports and exports share. JSON has no NaN, so null stands for it.
#pragma once

#include <cmath>
#include <nlohmann/json.hpp>

#include "xray/report/reading.hpp"
#include "xray/support/require.hpp"

namespace xray {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Cause, id, text, fix)

inline void to_json(nlohmann::json& json, const Rival& rival) {
  json = {{"cause", rival.cause}, {"weights", rival.weights}};
}

inline void to_json(nlohmann::json& json, const Objective& objective) {
  json = {{"description", objective.description},
          {"weights", objective.weights},
          {"rivals", objective.rivals}};
}

inline void to_json(nlohmann::json& json, const UnintendedTarget& target) {
  json = {{"kind", target.kind},     {"sequence", target.sequence}, {"position", target.position},
          {"places", target.places}, {"inputId", target.input_id},  {"targetId", target.target_id},
          {"weight", target.weight}};
}

inline void to_json(nlohmann::json& json, const Terms& terms) {
  json = {{"labelSmoothing", terms.label_smoothing},
          {"zLoss", terms.z_loss},
          {"entropy", terms.entropy},
          {"padding", terms.padding},
          {"unexplained", terms.unexplained}};
}

namespace detail {

inline void to_json(nlohmann::json& json, const Run& run) { json = {run.begin, run.end}; }

inline double number_or_nan(const nlohmann::json& json) {
  return json.is_null() ? NAN : json.get<double>();
}

/// Text from users and libraries need not be valid UTF-8.
inline std::string dump(const nlohmann::json& json) {
  return json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// Refuses a document of a later version than this release reads. `what` is "report" or the like.
inline void require_version(const nlohmann::json& json, std::string_view what, int newest) {
  const auto& version = json.at("schemaVersion");
  require(version.is_number_integer() && version >= 1, "the ", what,
          " has no valid schemaVersion.");
  require(version <= newest, "the ", what, " has schemaVersion ", version,
          ", but this release reads up to ", newest, ". Upgrade Token X-ray.");
}

/// Calls `read`, and turns a missing or mistyped member into std::invalid_argument.
template <class Read>
auto reading_json(std::string_view what, const Read& read) {
  try {
    return read();
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();
    throw std::invalid_argument(
        text("the ", what, " is damaged: ", reason.substr(reason.find("] ") + 2), "."));
  }
}

}  // namespace detail
}  // namespace xray
