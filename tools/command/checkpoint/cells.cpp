#include "tools/command/checkpoint/cells.hpp"

#include <algorithm>
#include <utility>

#include "xray/support/require.hpp"
#include "xray/tracing/layout.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;

constexpr std::string_view kSeparators = "\t;|, ";
constexpr size_t kMaxCells = kMaxTokens;

std::string trimmed(std::string_view cell) {
  const size_t first = cell.find_first_not_of(" \t");
  if (first == std::string_view::npos) return "";
  return std::string(cell.substr(first, cell.find_last_not_of(" \t") + 1 - first));
}

}  // namespace

char separator_of(std::string_view line) {
  std::string unquoted;
  bool quoted = false;
  for (const char c : line) {
    quoted = quoted != (c == '"');
    unquoted += quoted ? '"' : c;
  }
  // A tab at the start follows an empty cell. Other outer blanks mean nothing.
  const size_t found =
      kSeparators.find_first_of((line.starts_with('\t') ? "\t" : "") + trimmed(unquoted));
  return found == std::string_view::npos ? '\n' : kSeparators[found];
}

std::vector<CellRow> split_cells(std::string_view table, char separator, size_t first_line) {
  std::vector<CellRow> rows;
  CellRow row{first_line};
  std::string cell;
  size_t line = first_line;
  size_t cells = 0;
  bool quoted = false;
  bool begun = false;
  for (size_t i = 0; i <= table.size(); ++i) {
    if (!quoted && !begun && row.cells.empty() && table.substr(i).starts_with("# ")) {
      i = std::min(table.find('\n', i), table.size());
    }
    const char c = i < table.size() ? table[i] : '\n';
    line += c == '\n';
    if (c == '"' && quoted && table.substr(i).starts_with("\"\"")) {
      cell += table[i++];
    } else if (c == '"' && (quoted || !begun)) {
      quoted = !quoted;
    } else if (quoted || (c != separator && c != '\n')) {
      cell += c;
      begun |= c != ' ';
    } else {
      if (++cells > kMaxCells) {
        throw std::invalid_argument(
            text("there are more than ", kMaxCells, " cells. Give the lengths of one batch."));
      }
      if (separator != ' ' || !cell.empty()) row.cells.push_back(trimmed(std::exchange(cell, "")));
      begun = false;
      if (c != '\n') continue;
      row.width = row.cells.size();
      while (!row.cells.empty() && row.cells.back().empty()) row.cells.pop_back();
      if (!row.cells.empty()) rows.push_back(std::move(row));
      row = {line};
    }
  }
  require(!quoted, "line ", row.line, " opens a quote that is never closed.");
  return rows;
}

}  // namespace xray::checkpoint
