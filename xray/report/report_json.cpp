// The saved form of a report. docs/formats.md describes it.
#include <algorithm>
#include <climits>
#include <numeric>

#include "xray/report/json.hpp"
#include "xray/report/saved_validation.hpp"
#include "xray/support/files.hpp"

namespace xray {
namespace {

using detail::Reading;
using detail::require;
using Json = nlohmann::json;

constexpr const char* kFormat = "token-xray-report";
constexpr int kVersion = 1;

/// A member that is a whole number, or lists of them. Converting any other number to an int would
/// drop its fraction, wrap, or be undefined.
const Json& whole(const Json& owner, const char* name, int low = 0, int high = INT_MAX) {
  const auto fits = [&](const auto& self, const Json& value) -> bool {
    if (value.is_array()) {
      return std::all_of(value.begin(), value.end(), [&](const Json& v) { return self(self, v); });
    }
    return value.is_number_integer() && value.get<double>() >= low && value.get<double>() <= high;
  };
  require(fits(fits, owner.at(name)), "the report is damaged: \"", name,
          "\" must hold whole numbers from ", low, " to ", high, ".");
  return owner.at(name);
}

Weights weights_from(const Json& json) {
  Weights weights;
  for (const Json& row : json.get_ref<const Json::array_t&>()) {
    auto& values = weights.emplace_back();
    for (const Json& value : row.get_ref<const Json::array_t&>()) {
      values.push_back(detail::number_or_nan(value));
    }
  }
  return weights;
}

std::vector<Rival> rivals_from(const Json& json) {
  std::vector<Rival> rivals;
  for (const Json& rival : json) {
    rivals.push_back({rival.at("cause"), weights_from(rival.at("weights"))});
  }
  return rivals;
}

Reading reading_from(const Json& json) {
  Reading reading;
  whole(json, "lengths", 1, detail::kMaxSeenTokens).get_to(reading.lengths);
  whole(json, "seenLengths", 1, detail::kMaxSeenTokens).get_to(reading.seen_lengths);
  for (const Json& row : whole(json, "runs")) {
    auto& runs = reading.runs.emplace_back();
    for (const Json& run : row) runs.push_back({run.at(0), run.at(1)});
  }
  reading.weights = weights_from(json.at("weights"));
  for (const auto& row : reading.weights) reading.targets.push_back(row.size());
  json.at("rounding").get_to(reading.rounding);
  for (const Json& row : json.value("precise", Json::array())) {
    auto& precise = reading.precise.emplace_back();
    for (const Json& weight : row) {
      precise.push_back({whole(weight, "target"), weight.at("error"), weight.at("rounding")});
    }
  }
  reading.half_softmax = json.value("halfSoftmax", false);
  reading.undone_factor = json.value("undoneFactor", 1.0);
  whole(json, "pooled").get_to(reading.pooled);
  for (const Json& target : json.at("unintended")) {
    reading.unintended.push_back({target.at("kind"), whole(target, "sequence", -1),
                                  whole(target, "position", -1), whole(target, "places"),
                                  whole(target, "inputId"), whole(target, "targetId"),
                                  target.at("weight")});
  }
  for (const auto& [kind, total] : json.at("unintendedTotals").items()) {
    reading.unintended_totals[kind] = {whole(total, "places"), total.at("weight")};
  }
  const Json& terms = json.at("terms");
  reading.terms = {terms.at("labelSmoothing"), terms.at("zLoss"), terms.at("entropy"),
                   terms.at("padding"), terms.at("unexplained")};
  reading.min_cos = detail::number_or_nan(json.at("minCos"));
  reading.residual = detail::number_or_nan(json.at("impurity"));
  json.at("impurities").get_to(reading.residual_causes);
  reading.gradient_norm = detail::number_or_nan(json.at("gradientNorm"));
  reading.precision = detail::precision_named(json.at("precision").get<std::string>());
  json.at("tolerance").get_to(reading.tolerance);
  if (!json.at("noReading").is_null()) reading.no_reading = json.at("noReading").get<Cause>();
  json.at("findings").get_to(reading.findings);
  reading.rivals = rivals_from(json.at("rivals"));
  if (const auto saved = json.find("objective"); saved != json.end()) {
    reading.objective.emplace(weights_from(saved->at("weights")), saved->at("description"));
    reading.objective->rivals = rivals_from(saved->at("rivals"));
  }
  json.at("shapeOnly").get_to(reading.shape_only);
  whole(json, "split").get_to(reading.split);
  whole(json, "passPositions").get_to(reading.pass_positions);
  json.at("blindSpots").get_to(reading.blind_spots);
  json.at("notes").get_to(reading.notes);
  json.at("versions").get_to(reading.versions);
  return reading;
}

void require_consistent(const Reading& reading) {
  const auto sound = [](bool holds, const char* what) {
    require(holds, "the report is damaged: ", what, ".");
  };
  const size_t sequences = reading.weights.size();
  const int64_t tokens =
      std::accumulate(reading.seen_lengths.begin(), reading.seen_lengths.end(), int64_t{0});
  require(tokens <= detail::kMaxSeenTokens, "the report has ", tokens, " tokens, but the limit is ",
          detail::kMaxSeenTokens, ".");
  const double total = reading.total_targets();
  sound(total > 0, "it has no weights");
  sound(reading.lengths.size() == sequences && reading.seen_lengths.size() == sequences &&
            reading.runs.size() == sequences && reading.rounding.size() == sequences,
        "its lists differ in their number of sequences");
  for (size_t i = 0; i < sequences; ++i) {
    const int64_t seen = reading.seen_lengths[i];
    int64_t targets = 0;
    int end = 1;
    for (const detail::Run& run : reading.runs[i]) {
      sound(run.begin >= end && run.end > run.begin && run.end <= seen + 1,
            "a target stands outside its sequence");
      end = run.end;
      targets += run.end - run.begin;
    }
    sound(targets == reading.targets[i] && reading.lengths[i] >= 1 && seen >= reading.lengths[i] &&
              seen - reading.lengths[i] <= 2,
          "a row of weights does not match its sequence");
    sound(reading.rounding[i] >= 0, "an allowance is negative");
    sound(reading.no_reading ||
              std::ranges::none_of(reading.weights[i], [](double w) { return std::isnan(w); }),
          "a weight is missing");
  }
  sound(reading.precise.empty() || reading.precise.size() == sequences,
        "`precise` has another number of sequences");
  for (size_t i = 0; i < reading.precise.size(); ++i) {
    for (const auto& [target, error, rounding] : reading.precise[i]) {
      sound(target < reading.targets[i] && error >= 0, "`precise` names a missing target");
    }
  }
  for (const auto& targets : reading.pooled) {
    for (const int t : targets) sound(t >= 0 && t < total, "`pooled` names a missing target");
  }
  for (const UnintendedTarget& target : reading.unintended) {
    sound(target.sequence >= -1 && target.sequence < static_cast<int64_t>(sequences),
          "`unintended` names a missing sequence");
  }
  int64_t places = 0;
  for (const auto& [kind, strays] : reading.unintended_totals) places += strays.places;
  sound(places <= INT_MAX, "`unintendedTotals` counts too many places");
  for (const auto& rank : reading.split) {
    for (const auto& pass : rank) {
      for (const int i : pass) sound(i >= 0 && i < sequences, "`split` names a missing sequence");
    }
  }
  sound(reading.tolerance >= 0, "the tolerance is negative");
}

}  // namespace

std::string Report::to_json() const {
  const Reading& reading = *reading_;
  Json totals = Json::object();
  for (const auto& [kind, total] : reading.unintended_totals) {
    totals[kind] = {{"places", total.places}, {"weight", total.weight}};
  }
  Json json = {{"format", kFormat},
               {"schemaVersion", kVersion},
               {"versions", reading.versions},
               {"lengths", reading.lengths},
               {"seenLengths", reading.seen_lengths},
               {"runs", reading.runs},
               {"rounding", reading.rounding},
               {"pooled", reading.pooled},
               {"unintended", reading.unintended},
               {"unintendedTotals", totals},
               {"terms", reading.terms},
               {"minCos", reading.min_cos},
               {"impurity", reading.residual},
               {"impurities", reading.residual_causes},
               {"gradientNorm", reading.gradient_norm},
               {"precision", detail::facts(reading.precision).name},
               {"tolerance", reading.tolerance},
               {"noReading", reading.no_reading ? Json(*reading.no_reading) : Json()},
               {"findings", reading.findings},
               {"rivals", reading.rivals},
               {"shapeOnly", reading.shape_only},
               {"split", reading.split},
               {"passPositions", reading.pass_positions},
               {"blindSpots", reading.blind_spots},
               {"notes", reading.notes}};
  json["weights"] = reading.weights;
  for (const auto& row : reading.precise) {
    Json& saved = json["precise"].emplace_back(Json::array());
    for (const auto& [target, error, rounding] : row) {
      saved.push_back({{"target", target}, {"error", error}, {"rounding", rounding}});
    }
  }
  if (reading.half_softmax) json["halfSoftmax"] = true;
  if (reading.undone_factor != 1) json["undoneFactor"] = reading.undone_factor;
  if (reading.objective) json["objective"] = *reading.objective;
  return detail::dump(json) + "\n";
}

Report Report::from_json(std::string_view text) {
  const Json json = detail::parse_json(text);
  require(json.is_object() && json.value("format", Json()) == kFormat,
          "the JSON is not a Token X-ray report: its \"format\" is not \"", kFormat, "\".");
  Reading reading = detail::reading_json("report", [&] {
    detail::require_version(json, "report", kVersion);
    return reading_from(json);
  });
  require_consistent(reading);
  return detail::make_report(std::move(reading));
}

void Report::save(const std::filesystem::path& path) const { detail::write_file(path, to_json()); }

Report Report::load(const std::filesystem::path& path) { return detail::load_saved<Report>(path); }

}  // namespace xray
