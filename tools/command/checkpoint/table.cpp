// Finds the lengths in delimited text: under a header, one on each line, or all on one line.
#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>
#include <span>

#include "tools/command/checkpoint/cells.hpp"
#include "tools/command/checkpoint/length_list.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;
using Rows = std::span<const CellRow>;

/// The labels of rows that sum up the others, as plain_name writes them.
constexpr std::array<std::string_view, 9> kSummaryLabels{
    "total", "totals", "subtotal", "grandtotal", "sum", "mean", "average", "avg", "median"};

std::string line_of(const CellRow& row) { return "line " + std::to_string(row.line); }

bool is_number(const std::string& cell) { return std::isfinite(number_in(cell)); }

/// Whether a cell could be a length or a list of ids, so that its row is no title.
bool is_value(const std::string& cell) { return is_number(cell) || cell.starts_with('['); }

/// A line of the text, split at its own separator.
struct Line {
  std::string_view text;
  char separator;
  CellRow row;
};

/// pandas writes a Series without a name under the header ",0".
bool is_series_header(const CellRow& row) { return row.cells == std::vector<std::string>{"", "0"}; }

/// The lines down to the first that has a value, without empty ones and comments.
std::vector<Line> first_lines(std::string_view table) {
  std::vector<Line> lines;
  for (size_t number = 1; !table.empty(); ++number) {
    const std::string_view text = table.substr(0, table.find('\n'));
    table.remove_prefix(std::min(text.size() + 1, table.size()));
    // A quote that goes on to the next line is closed here.
    const bool is_open = std::ranges::count(text, '"') % 2 == 1;
    const char separator = separator_of(text);
    std::vector<CellRow> rows =
        split_cells(std::string(text) + (is_open ? "\"" : ""), separator, number);
    if (rows.empty()) continue;
    lines.push_back({text, separator, std::move(rows.front())});
    // A title may have a number among its words.
    const std::vector<std::string>& cells = lines.back().row.cells;
    if (separator == ' ' ? is_value(cells[0]) : std::ranges::any_of(cells, is_value)) break;
  }
  return lines;
}

/// A spreadsheet's sum under the lengths may have any label, or none.
void require_no_total(const LengthList& lengths, const CellRow& last) {
  const std::vector<int64_t>& values = lengths.values();
  if (values.size() < 3 || std::reduce(values.begin(), values.end() - 1) != values.back()) return;
  const bool is_numbered = last.cells.size() > 1 && is_number(last.cells[0]) &&
                           number_in(last.cells[0]) != static_cast<double>(values.back());
  require(is_numbered, line_of(last),
          " has the sum of the lengths above it, so it may be a total. "
          "Remove it, or give the lengths as a JSON array.");
}

void add_rows(const CellRow& header, Rows rows, LengthList& lengths) {
  const std::vector<std::string>& names = header.cells;
  const bool is_series = is_series_header(header) && lengths.column().empty();
  for (const std::string& name : names) {
    require(!lengths.reads(name) || std::ranges::count(names, plain_name(name), plain_name) == 1,
            line_of(header), " has two columns named ", name, ".");
  }
  for (const CellRow& row : rows) {
    const std::string where = line_of(row);
    require(row.cells.size() <= header.width && row.width >= names.size(), where, " has ",
            counted(static_cast<long long>(row.width), "cell"), ", but the header has ",
            header.width, ".");
    const std::string& label = *std::ranges::find_if_not(row.cells, &std::string::empty);
    require(std::ranges::count(kSummaryLabels, plain_name(label)) == 0, where,
            " is a total or an average (", label, "), not a sequence. Remove it.");
    nlohmann::json object;
    for (size_t i = 0; i < names.size(); ++i)
      object[names[i]] = i < row.cells.size() ? row.cells[i] : "";
    lengths.add(is_series ? object.at("0") : object, where);
  }
  if (!rows.empty()) require_no_total(lengths, rows.back());
}

void add_list(const Line& first, Rows rows, LengthList& lengths) {
  const std::vector<std::string>& cells = rows[0].cells;
  require(std::ranges::any_of(cells, is_value), line_of(rows[0]), " has ",
          first.text.substr(0, 200), ", and none of that is a length or a column named ",
          lengths.column().empty() ? "length" : lengths.column(),
          ". Choose a column with --column NAME, or remove the line.");
  require(lengths.column().empty(), "there is no header, so no column is named ", lengths.column(),
          ".");
  require(rows.size() > 1 || !cells[0].starts_with('['), line_of(rows[0]),
          " could be lengths or the ids of one row. Leave only the brackets and numbers in the "
          "file for lengths, or add a header input_ids.");
  if (rows.size() == 1 && cells.size() > 1) {
    // 1,512 may be one length, whether it is the whole line or a word of "5, 1,512".
    const size_t begin = first.text.find_first_not_of(" \t");
    const size_t end = first.text.find_last_not_of(" \t") + 1;
    require_ungrouped(first.text.substr(begin, end - begin), line_of(rows[0]));
    for (const CellRow& words : split_cells(first.text, ' ')) {
      for (const std::string& word : words.cells) {
        require_ungrouped(word.substr(0, word.size() - word.ends_with(',')), line_of(rows[0]));
      }
    }
    for (const std::string& cell : cells) add_list_item(cell, line_of(rows[0]), lengths);
    return;
  }
  for (const CellRow& row : rows) {
    require(
        row.cells.size() == 1, line_of(row), " has ", row.cells.size(),
        " cells, so this may be a table without a header. Add one that names the column of "
        "lengths \"length\", or write one length on each line, without a separator for thousands.");
    lengths.add(row.cells[0], line_of(row));
  }
  require_no_total(lengths, rows.back());
}

}  // namespace

void add_list_item(const std::string& item, const std::string& where, LengthList& lengths) {
  require(item.size() != 3 || item[0] != '0', where, " has ", item,
          ". Write lengths without a separator for thousands.");
  lengths.add(item, where);
}

void add_table(std::string_view table, LengthList& lengths) {
  std::vector<Line> lines = first_lines(table);
  if (lines.empty()) return;
  const auto rows_from = [&](const Line& line) {
    return split_cells(table.substr(line.text.data() - table.data()), line.separator,
                       line.row.line);
  };
  const auto reads = [&](const std::string& name) { return lengths.reads(name); };
  // The header is the last of these lines that names the column. Those above it are titles.
  for (auto line = lines.rbegin(); line != lines.rend(); ++line) {
    // One column's name may have spaces.
    if (line->separator == ' ' && reads(std::string(line->text))) {
      line->separator = '\n';
    } else if (std::ranges::none_of(line->row.cells, reads) &&
               !(is_series_header(line->row) && lengths.column().empty())) {
      continue;
    }
    const std::vector<CellRow> rows = rows_from(*line);
    return add_rows(rows.at(0), Rows(rows).subspan(1), lengths);
  }
  add_list(lines.front(), rows_from(lines.front()), lengths);
}

}  // namespace xray::checkpoint
