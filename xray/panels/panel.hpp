// A panel is one judged run, as `token-xray report` lists it and an export holds it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "token_xray/verdict.hpp"

namespace xray::detail {

inline constexpr int kExportVersion = 1;

using Versions = std::map<std::string, std::string>;

struct Panel {
  /// The export's section: "aggregation" or "leak".
  std::string section = "aggregation";
  std::string id;
  /// "reference", "emulation", "real", or "user" for a user's own step.
  std::string kind;
  std::string title;
  /// "pass", "fail", "no reading" or "skipped".
  std::string verdict;
  std::vector<Cause> causes;
  /// The measurement in a few words, or why it was skipped.
  std::string summary;
  /// How the run differs from what its scenario expects. Empty if it does not.
  std::string surprise;
  Versions versions;
  /// A JSON object with the section's own members.
  std::string members = "{}";
  /// The rows of docs/faults.md that its scenario reproduces, or shows to be absent.
  std::vector<int> faults;
};

/// What a scenario must read.
struct Expectation {
  /// The id of the main cause. Empty: a pass.
  std::string cause;
  /// The closed form of the fault, which the measured weights must match.
  std::optional<Weights> weights;
};

std::string_view outcome_name(Outcome outcome);

/// Judges a report and fills in everything but the id, kind and title. Without an expectation,
/// nothing is a surprise.
Panel weight_panel(const Report& report, const Objective& intended,
                   const std::optional<Expectation>& expected = {},
                   std::optional<double> tolerance = {});

/// The same for a verdict that is already made.
Panel weight_panel(const Report& report, const Objective& intended, const Verdict& verdict);

/// How the verdict differs from what a scenario expects. Empty if it does not.
std::string surprise_in(const Report& report, const Verdict& verdict, const Expectation& expected);

/// The export. The same panels give the same bytes.
std::string export_json(const std::vector<Panel>& panels, const Versions& versions = {});

/// The panels of an export. Throws std::invalid_argument for anything else.
std::vector<Panel> panels_from_json(std::string_view json);

/// A table of the panels, with a closing count.
std::string panel_table(const std::vector<Panel>& panels, bool colour);

/// If TOKEN_XRAY_REPORT_DIR names a folder, saves an export of this one panel there under a new
/// name made from its title. Returns a line for the failure message, or nothing.
std::string keep_panel(Panel panel);
bool keeps_panels();

}  // namespace xray::detail
