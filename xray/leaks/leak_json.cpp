// A LeakReport as a saved file and as a panel.
#include <algorithm>
#include <climits>
#include <cmath>

#include "xray/leaks/leak_batch.hpp"
#include "xray/leaks/leak_panel.hpp"
#include "xray/leaks/leak_reading.hpp"
#include "xray/report/json.hpp"
#include "xray/support/files.hpp"
#include "xray/support/require.hpp"

namespace xray {
namespace detail {
namespace {

using nlohmann::json;

constexpr int kLeakVersion = 1;

/// Most entries are exactly zero. Writing those as 0 and not 0.0 keeps the file small.
json sizes_json(const std::vector<double>& sizes) {
  json out = json::array();
  for (const double size : sizes) out.push_back(size == 0 ? json(0) : json(size));
  return out;
}

json matrix_json(const Matrix& matrix) {
  json out = json::array();
  for (const std::vector<double>& row : matrix) out.push_back(sizes_json(row));
  return out;
}

json members_of(const LeakReport& report) {
  const LeakReading& reading = report.reading();
  const LeakReading nothing;
  const LeakReading& sizes = reading.read ? reading : nothing;
  json out = {{"maxLeak", report.max_leak()},
              {"lengths", reading.lengths},
              {"declared", sizes.declared},
              {"future", sizes_json(sizes.future)},
              {"padding", sizes_json(sizes.padding)},
              {"reach", reading.reach},
              {"unrestartedPositions", reading.unrestarted},
              {"passes", reading.passes},
              {"blindSpots", reading.blind_spots},
              {"notes", reading.notes}};
  out["matrix"] = matrix_json(sizes.matrix);
  out["tokenMap"] = matrix_json(sizes.token_map);
  return out;
}

void require_member(bool holds, std::string_view member, std::string_view rule) {
  require(holds, "the leak report is damaged: \"", member, "\" must ", rule, ".");
}

int integer_from(const json& value, std::string_view member, int64_t low, int64_t high) {
  require_member(value.is_number_integer() && value >= low && value <= high, member,
                 text("hold whole numbers from ", low, " to ", high));
  return value.get<int>();
}

std::vector<int> integers_from(const json& values, std::string_view member, int64_t low,
                               int64_t high) {
  require_member(values.is_array(), member, "be a list");
  std::vector<int> out;
  for (const json& value : values) out.push_back(integer_from(value, member, low, high));
  return out;
}

std::vector<double> sizes_from(const json& values, std::string_view member, size_t count) {
  require_member(values.is_array() && values.size() == count, member, "match the lengths");
  auto sizes = values.get<std::vector<double>>();
  require_member(std::ranges::all_of(sizes, [](double x) { return x >= 0 && std::isfinite(x); }),
                 member, "hold finite sizes of 0 or more");
  return sizes;
}

Matrix matrix_from(const json& rows, std::string_view member, size_t count) {
  require_member(rows.is_array() && rows.size() == count, member, "match the lengths");
  Matrix matrix;
  for (const json& row : rows) matrix.push_back(sizes_from(row, member, count));
  return matrix;
}

LeakReading reading_from(const json& saved) {
  std::vector<int> lengths = integers_from(saved.at("lengths"), "lengths", 1, kMaxTokens);
  const int count = static_cast<int>(lengths.size());
  require_member(count >= 1 && count <= kMaxLeakSequences, "lengths", "list 1 to 4,096 sequences");
  auto causes = saved.at("causes").get<std::vector<Cause>>();

  LeakReading reading;
  if (saved.at("maxLeak").is_null()) {
    reading = no_leak_reading(std::move(lengths), std::move(causes));
  } else {
    reading = {std::move(lengths), true, matrix_from(saved.at("matrix"), "matrix", count)};
    reading.causes = std::move(causes);
    for (const json& row : saved.at("declared")) {
      std::ranges::sort(
          reading.declared.emplace_back(integers_from(row, "declared", 0, count - 1)));
    }
    require_member(std::ssize(reading.declared) == count, "declared", "match the lengths");
    reading.future = sizes_from(saved.at("future"), "future", count);
    reading.padding = sizes_from(saved.at("padding"), "padding", count);
    size_t tokens = 0;
    for (const int length : reading.lengths) tokens += length;
    const json& map = saved.at("tokenMap");
    reading.token_map = matrix_from(map, "tokenMap", map.empty() ? 0 : tokens);
  }
  reading.reach = integer_from(saved.at("reach"), "reach", 0, INT_MAX);
  reading.passes = integer_from(saved.at("passes"), "passes", 0, INT_MAX);
  reading.unrestarted =
      integers_from(saved.at("unrestartedPositions"), "unrestartedPositions", 0, count - 1);
  saved.at("blindSpots").get_to(reading.blind_spots);
  saved.at("notes").get_to(reading.notes);
  reading.versions = saved.value("versions", Versions{});
  return reading;
}

std::string surprise_in(const LeakReport& report, const Verdict& verdict,
                        const LeakExpectation& expected) {
  if (auto other = unexpected_cause(verdict.causes, expected.cause); !other.empty()) return other;
  if (expected.reach && *expected.reach != report.reach()) {
    return text("expected a reach of ", *expected.reach, " tokens, but got ", report.reach());
  }
  const int count = static_cast<int>(report.lengths().size());
  for (int i = 0; i < count && expected.cells; ++i) {
    for (int j = 0; j < count; ++j) {
      const bool leaks = std::ranges::count(*expected.cells, std::pair{i, j}) > 0;
      if (i == j || (leaks ? report.matrix()[i][j] > 0 : report.matrix()[i][j] == 0)) continue;
      return text("expected sequence ", i, leaks ? " to" : " not to", " reach sequence ", j);
    }
  }
  return "";
}

}  // namespace

Panel leak_panel(const LeakReport& report, const std::optional<LeakExpectation>& expected) {
  const Verdict verdict = check_no_leak(report);
  return {.section = Section::leaks,
          .verdict = panel_verdict(verdict.outcome),
          .causes = verdict.causes,
          .summary = leak_summary(report),
          .surprise = expected ? surprise_in(report, verdict, *expected) : "",
          .versions = report.reading().versions,
          .members = std::make_shared<const json>(members_of(report))};
}

std::string keep_leaks(const LeakReport& report, const std::string& title) {
  Panel panel = leak_panel(report);
  panel.title = title;
  return keep_panel(std::move(panel));
}

}  // namespace detail

std::string LeakReport::to_json() const {
  nlohmann::json saved = detail::members_of(*this);
  saved["format"] = detail::kLeakFormat;
  saved["schemaVersion"] = detail::kLeakVersion;
  saved["causes"] = reading_->causes;
  saved["versions"] = reading_->versions;
  return detail::dump(saved) + "\n";
}

LeakReport LeakReport::from_json(std::string_view json) {
  const nlohmann::json saved = detail::parse_json(json);
  detail::require(saved.contains("format") && saved["format"] == std::string(detail::kLeakFormat),
                  "the JSON is not a Token X-ray leak report: its \"format\" is not \"",
                  detail::kLeakFormat, "\".");
  LeakReport report(detail::reading_json("leak report", [&] {
    detail::require_version(saved, "leak report", detail::kLeakVersion);
    return std::make_shared<detail::LeakReading>(detail::reading_from(saved));
  }));
  detail::require_member(report.reading().causes.empty() == (report.max_leak() == 0), "causes",
                         "be empty exactly if nothing leaks");
  return report;
}

void LeakReport::save(const std::filesystem::path& path) const {
  detail::write_file(path, to_json());
}

LeakReport LeakReport::load(const std::filesystem::path& path) {
  return detail::load_saved<LeakReport>(path);
}

}  // namespace xray
