// The JSON of the values that reports and exports share. JSON has no NaN, so null stands for it.
#pragma once

#include <climits>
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

/// JSON does not tell 5 from 5.0, and other programs write either. Converting any other number to
/// an int would drop its fraction, wrap, or be undefined.
inline bool is_whole(const nlohmann::json& value, double low, double high) {
  const double number = value.is_number() ? value.get<double>() : NAN;
  return number >= low && number <= high && number == std::floor(number);
}

/// An error of nlohmann/json, without its code.
inline std::string_view reason_of(const nlohmann::json::exception& error) {
  const std::string_view what = error.what();
  return what.substr(what.find("] ") + 2);
}

/// Refuses a document of a later version than this release reads. `what` is "report" or the like.
inline void require_version(const nlohmann::json& json, std::string_view what, int newest) {
  const auto& version = json.at("schemaVersion");
  require(is_whole(version, 1, INFINITY), "the ", what, " has no valid schemaVersion: it is ",
          dump(version).substr(0, 80), ", but must be a whole number from 1.");
  require(version <= newest, "the ", what, " has schemaVersion ", version,
          ", but this release reads up to ", newest, ". Upgrade Token X-ray.");
}

/// Calls `read`, and turns a missing or mistyped member into std::invalid_argument.
template <class Read>
auto reading_json(std::string_view what, const Read& read) {
  try {
    return read();
  } catch (const nlohmann::json::exception& error) {
    throw std::invalid_argument(text("the ", what, " is damaged: ", reason_of(error), "."));
  }
}

/// Reads the members of a saved report, and names the member in any error.
class SavedMembers {
 public:
  /// `what` is "report" or the like.
  SavedMembers(std::string_view what, const nlohmann::json& json) : what_(what), json_(json) {}

  /// Calls `build` on this. A missing or mistyped value is blamed on the member last asked for.
  template <class Build>
  auto read(const Build& build) {
    try {
      return build(*this);
    } catch (const nlohmann::json::exception& error) {
      throw std::invalid_argument(
          text("the ", what_, " is damaged: in \"", current_, "\", ", reason_of(error), "."));
    }
  }

  bool has(const char* name) const { return json_.contains(name); }

  const nlohmann::json& at(const char* name) {
    require(has(name), "the ", what_, " is damaged: it has no \"", name, "\".");
    current_ = name;
    return json_[name];
  }

  /// A member that is a whole number, or lists of them.
  const nlohmann::json& whole(const char* name, int64_t low = 0, int64_t high = INT_MAX) {
    return whole(at(name), low, high);
  }

  /// The same for a part of the member last asked for.
  const nlohmann::json& whole(const nlohmann::json& part, int64_t low = 0,
                              int64_t high = INT_MAX) const {
    if (part.is_array()) {
      for (const nlohmann::json& value : part) whole(value, low, high);
    } else if (!is_whole(part, low, high)) {
      expect(false, text("hold whole numbers from ", low, " to ", high));
    }
    return part;  // NOLINT(bugprone-return-const-ref-from-parameter): it is part of the document.
  }

  /// Refuses the member last asked for, unless it follows the rule.
  void expect(bool holds, std::string_view rule) const {
    require(holds, "the ", what_, " is damaged: \"", current_, "\" must ", rule, ".");
  }

 private:
  std::string_view what_;
  const nlohmann::json& json_;
  std::string_view current_;
};

}  // namespace detail
}  // namespace xray
