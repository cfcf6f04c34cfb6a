// The export: panels as JSON. docs/formats.md describes it.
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

constexpr std::array kSections{"aggregation", "leak"};

Json panel_json(const Panel& panel) {
  Json json = Json::parse(panel.members);
  json.update({{"id", panel.id},
               {"kind", panel.kind},
               {"title", panel.title},
               {"verdict", panel.verdict},
               {"causes", panel.causes},
               {"summary", panel.summary},
               {"surprise", panel.surprise},
               {"versions", panel.versions}});
  if (!panel.faults.empty()) json["faults"] = panel.faults;
  // Every panel has its section's figures. Null says that they were not measured.
  if (panel.section == "leak") {
    json.emplace("maxLeak", nullptr);
  } else {
    json.emplace("maxDeviation", nullptr);
    json.emplace("minCos", nullptr);
  }
  return json;
}

Panel panel_from(const char* section, size_t index, Json json) {
  const std::string owner = text("panel ", index, " of the export's \"", section, "\"");
  Panel panel{.section = section};
  const auto take = [&](const char* name, auto& value) {
    try {
      if (json.contains(name)) json[name].get_to(value);
    } catch (const Json::exception&) {
      throw std::invalid_argument(text(owner, " is damaged: \"", name, "\" has the wrong type."));
    }
    json.erase(name);
  };
  for (const char* name : {"id", "kind", "title"}) {
    require(json.contains(name), owner, " is damaged: it has no \"", name, "\".");
  }
  require_members(section, json, owner);
  take("id", panel.id);
  take("kind", panel.kind);
  take("title", panel.title);
  take("verdict", panel.verdict);
  take("causes", panel.causes);
  take("summary", panel.summary);
  take("surprise", panel.surprise);
  take("versions", panel.versions);
  take("faults", panel.faults);
  panel.members = dump(json);
  return panel;
}

const char* report_folder() { return std::getenv("TOKEN_XRAY_REPORT_DIR"); }

}  // namespace

std::string_view outcome_name(Outcome outcome) {
  return outcome == Outcome::pass ? "pass" : outcome == Outcome::fail ? "fail" : "no reading";
}

std::string export_json(const std::vector<Panel>& panels, const Versions& versions) {
  Json json = {{"schemaVersion", kExportVersion}, {"versions", versions}};
  json["versions"].emplace("token-xray", version());
  for (const char* section : kSections) json[section]["panels"] = Json::array();
  for (const Panel& panel : panels) {
    json.at(panel.section)["panels"].push_back(panel_json(panel));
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
    for (const char* section : kSections) {
      require(json[section].contains("panels") && json[section]["panels"].is_array(),
              "the JSON is not a Token X-ray export: it has no list \"", section, ".panels\".");
      size_t index = 0;
      for (Json& panel : json[section]["panels"]) {
        panels.push_back(panel_from(section, index++, std::move(panel)));
      }
    }
    return panels;
  });
}

bool keeps_panels() { return report_folder() != nullptr && *report_folder() != '\0'; }

std::string keep_panel(Panel panel) {
  if (!keeps_panels()) return "";
  panel.kind = "user";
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
