// The export: panels as JSON. docs/formats.md describes it.
#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <mutex>

#include "xray/panels/panel.hpp"
#include "xray/report/json.hpp"
#include "xray/report/saved_validation.hpp"
#include "xray/support/files.hpp"
#include "xray/support/version.hpp"

namespace xray::detail {
namespace {

using Json = nlohmann::json;

// These follow the order of their enumerations.
constexpr std::array kSections{"aggregation", "leak"};
constexpr std::array kKinds{"reference", "emulation", "real", "user", ""};
constexpr std::array kVerdicts{"pass", "fail", "no reading", "skipped", ""};

Json panel_json(const Panel& panel) {
  Json json = panel.members ? *panel.members : Json::object();
  json.emplace("kind", name_of(panel.kind));
  json.emplace("verdict", name_of(panel.verdict));
  json.update({{"id", panel.id},
               {"title", panel.title},
               {"causes", panel.causes},
               {"summary", panel.summary},
               {"surprise", panel.surprise},
               {"versions", panel.versions}});
  // Every panel has its section's figures. Null says that they were not measured.
  if (panel.section == Section::leaks) {
    json.emplace("maxLeak", nullptr);
  } else {
    json.emplace("maxDeviation", nullptr);
    json.emplace("minCos", nullptr);
  }
  return json;
}

const char* key_of(Section section) { return kSections[static_cast<size_t>(section)]; }

Panel panel_from(Section section, size_t index, Json json) {
  const std::string owner = text("panel ", index, " of the export's \"", key_of(section), "\"");
  Panel panel{.section = section};
  const auto take = [&](const char* name, auto& value) {
    try {
      if (json.contains(name)) json[name].get_to(value);
    } catch (const Json::exception& error) {
      throw std::invalid_argument(
          text(owner, " is damaged: \"", name, "\" cannot be read: ", reason_of(error), "."));
    }
    json.erase(name);
  };
  const auto take_word = [&]<class Enum>(const char* name, const auto& words, Enum& value) {
    std::string word;
    take(name, word);
    value = Enum(std::find(words.begin(), words.end() - 1, word) - words.begin());
    if (value == Enum::other) json[name] = word;
  };
  for (const char* name : {"id", "kind", "title"}) {
    require(json.contains(name), owner, " is damaged: it has no \"", name, "\".");
  }
  require_members(section == Section::leaks, json, owner);
  take("id", panel.id);
  take_word("kind", kKinds, panel.kind);
  take("title", panel.title);
  take_word("verdict", kVerdicts, panel.verdict);
  take("causes", panel.causes);
  take("summary", panel.summary);
  take("surprise", panel.surprise);
  take("versions", panel.versions);
  if (json.value("faults", Json()) == Json::array()) json.erase("faults");
  panel.members = std::make_shared<const Json>(std::move(json));
  return panel;
}

const char* report_folder() { return std::getenv("TOKEN_XRAY_REPORT_DIR"); }

}  // namespace

std::string_view name_of(PanelKind kind) { return kKinds[static_cast<size_t>(kind)]; }
std::string_view name_of(PanelVerdict verdict) { return kVerdicts[static_cast<size_t>(verdict)]; }
std::string_view outcome_name(Outcome outcome) { return name_of(panel_verdict(outcome)); }

PanelVerdict panel_verdict(Outcome outcome) {
  if (outcome == Outcome::no_reading) return PanelVerdict::no_reading;
  return outcome == Outcome::pass ? PanelVerdict::pass : PanelVerdict::fail;
}

std::string export_json(const std::vector<Panel>& panels, const Versions& versions) {
  Json json = {{"schemaVersion", kExportVersion}, {"versions", versions}};
  json["versions"].emplace("token-xray", version());
  for (const char* section : kSections) json[section]["panels"] = Json::array();
  for (const Panel& panel : panels) {
    json[key_of(panel.section)]["panels"].push_back(panel_json(panel));
    for (const auto& [name, release] : panel.versions) json["versions"].emplace(name, release);
  }
  return dump(json) + "\n";
}

std::vector<Panel> panels_from_json(std::string_view text) {
  Json json = parse_json(text);
  require(json.is_object() && json.contains("schemaVersion") && !json.contains("format"),
          "the JSON is not a Token X-ray export.");
  return reading_json("export", [&] {
    require_version(json, "export", kExportVersion);
    std::vector<Panel> panels;
    for (const Section section : {Section::weights, Section::leaks}) {
      Json& list = json[key_of(section)];
      require(list.contains("panels") && list["panels"].is_array(),
              "the JSON is not a Token X-ray export: it has no list \"", key_of(section),
              ".panels\".");
      for (size_t index = 0; Json& panel : list["panels"]) {
        panels.push_back(panel_from(section, index++, std::move(panel)));
      }
    }
    return panels;
  });
}

bool keeps_panels() { return report_folder() != nullptr && *report_folder() != '\0'; }

std::string keep_panel(Panel panel) {
  if (!keeps_panels()) return "";
  panel.id = panel.title.empty() ? "report" : panel.title.substr(0, 120);
  for (char& c : panel.id) {
    if (std::isalnum(static_cast<unsigned char>(c)) == 0 && c != '.' && c != '_') c = '-';
  }
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  try {
    const std::filesystem::path folder = report_folder();
    std::filesystem::create_directories(folder);
    std::filesystem::path path = folder / (panel.id + ".json");
    for (int copy = 2; std::filesystem::exists(path); ++copy) {
      path = folder / text(panel.id, "-", copy, ".json");
    }
    write_file(path, export_json({panel}));
    return text("\nSaved: ", path.string());
  } catch (const std::runtime_error& error) {
    return text("\nNot saved: ", error.what());
  }
}

}  // namespace xray::detail
