// Which cells of a table are the lengths.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <functional>
#include <span>

#include "tools/command/checkpoint/cells.hpp"
#include "tools/command/checkpoint/lengths.hpp"
#include "xray/support/require.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;
using Rows = std::span<const CellRow>;

/// In order of precedence, as `plain_name` writes them.
constexpr std::array<std::string_view, 13> kLengthNames{
    "length",      "lengths",   "len",     "seqlen",     "seqlength",   "sequencelength", "tokens",
    "totaltokens", "numtokens", "ntokens", "tokencount", "tokenlength", "lengthtokens"};

constexpr std::array<std::string_view, 6> kMissingNames{"nan",  "na",  "null",
                                                        "none", "inf", "infinity"};

/// Its ASCII letters and digits in lower case, or all of a name that has none.
std::string plain_name(std::string_view name) {
  std::string plain;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) plain += std::tolower(c);
  }
  return plain.empty() ? std::string(name) : plain;
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

/// "1,024", "1 024" or "1.000": a thousand to some people, and a list or a fraction to others.
bool is_grouped(std::string_view cell) {
  const size_t mark = cell.find_first_of(",. ");
  return mark >= 1 && mark <= 3 && cell.size() == mark + 4 &&
         std::ranges::count_if(cell, is_digit) == cell.size() - 1;
}

/// NaN unless the cell is one number, which may be written 5, 5.0, 5,0 or 5e0.
double number_in(std::string cell) {
  if (cell.starts_with('+')) cell.erase(0, 1);
  std::ranges::replace(cell, ',', '.');
  double value = NAN;
  const char* end = cell.data() + cell.size();
  return std::from_chars(cell.data(), end, value).ptr == end ? value : NAN;
}

void require_ungrouped(const std::string& cell, size_t line) {
  require(!is_grouped(cell), "line ", line, " has ", cell,
          ", which can be read in two ways. Write lengths without a separator for thousands.");
}

void add_cell(const std::string& cell, size_t line, LengthList& lengths) {
  require_ungrouped(cell, line);
  lengths.add(number_in(cell), "line", line, cell);
}

/// A row of data has a cell that begins as a number does.
bool is_data(const CellRow& row) {
  return std::ranges::any_of(row.cells, [](const std::string& cell) {
    const size_t first = cell.find_first_not_of("+-.");
    return first < cell.size() && is_digit(cell[first]);
  });
}

bool names_lengths(const CellRow& row, const std::string& wanted) {
  return std::ranges::any_of(row.cells, [&](const std::string& cell) {
    const std::string name = plain_name(cell);
    return wanted.empty() ? std::ranges::count(kLengthNames, name) > 0 : name == plain_name(wanted);
  });
}

/// Whether a cell above the first number could be a damaged number, such as NaN or #DIV/0!.
bool is_damaged_number(const std::string& cell) {
  const std::string name = plain_name(cell);
  return name.empty() || std::isalnum(static_cast<unsigned char>(name[0])) == 0 ||
         cell.starts_with('#') || std::ranges::any_of(name, is_digit) ||
         std::ranges::count(kMissingNames, name) > 0;
}

/// How many rows are titles or the header. A bad first value must not pass for one of them.
size_t rows_above_data(Rows rows, const std::string& wanted) {
  size_t above = std::ranges::find_if(rows, is_data) - rows.begin();
  for (size_t i = above; i > 0; --i) {
    if (names_lengths(rows[i - 1], wanted)) return i;
  }
  if (above == 0 || rows[above - 1].cells.size() > 1) return above;
  const bool under_a_name = above > 1 && rows[above - 2].line + 1 == rows[above - 1].line;
  return above - (under_a_name || is_damaged_number(rows[above - 1].cells[0]));
}

size_t length_column(const CellRow& header, const std::string& wanted) {
  const auto& names = header.cells;
  const auto named = [&](std::string_view name) {
    return std::ranges::find(names, name, plain_name) - names.begin();
  };
  std::vector<size_t> found;
  if (!wanted.empty()) {
    found = {static_cast<size_t>(named(plain_name(wanted)))};
  } else {
    for (const std::string_view name : kLengthNames) found.push_back(named(name));
    // Beside an unnamed index, as pandas and R write it, any name will do.
    if (names.size() == 2 && names[0].empty()) found.push_back(1);
  }
  std::erase(found, names.size());
  std::string listed;
  for (const std::string& name : names) listed += (listed.empty() ? "" : ", ") + name;
  require(!found.empty(), "line ", header.line, " names the columns ", listed.substr(0, 200),
          ", and none is ", wanted.empty() ? "length" : wanted, ". Choose one with --column NAME.");
  require(std::ranges::count(names, plain_name(names[found[0]]), plain_name) == 1, "line ",
          header.line, " has two columns named ", names[found[0]], ".");
  return found[0];
}

void add_column(const CellRow& header, Rows rows, const std::string& wanted, LengthList& lengths) {
  const size_t column = length_column(header, wanted);
  for (const auto& [line, cells] : rows) {
    require(cells.size() <= header.cells.size(), "line ", line, " has ", cells.size(),
            " cells, but the header has ", header.cells.size(), ".");
    const std::string label = plain_name(cells[0]);
    require(&line != &rows.back().line || (label != "total" && label != "sum"), "line ", line,
            " is a total, not a sequence. Remove it.");
    add_cell(column < cells.size() ? cells[column] : "", line, lengths);
  }
}

/// Every cell is a length, unless the rows could be a table or numbers such as 1,024.
void add_list(Rows rows, char separator, LengthList& lengths) {
  const size_t width = rows[0].cells.size();
  bool table = rows.size() > 1 && width > 1;
  bool numbered = true;
  for (size_t i = 0; i < rows.size(); ++i) {
    table &= rows[i].cells.size() == width;
    numbered &= number_in(rows[i].cells[0]) == number_in(rows[0].cells[0]) + i;
  }
  require(!table || (width > 2 && !numbered), "line ", rows[0].line, " begins a table of ", width,
          " columns without a header. Add one that names the column of lengths \"length\", or "
          "write one length on each line.");
  for (const auto& [line, cells] : rows) {
    if (rows.size() > 1 && cells.size() == 2 && (separator == ',' || separator == '\n')) {
      require_ungrouped(cells[0] + (separator == ',' ? ',' : ' ') + cells[1], line);
    }
    for (const std::string& cell : cells) {
      require(cell.size() != 3 || cell[0] != '0' || cells.size() == 1, "line ", line, " has ", cell,
              ". Write lengths without a separator for thousands.");
      add_cell(cell, line, lengths);
    }
  }
}

/// Splits each row's one cell at its spaces.
void split_words(std::span<CellRow> rows) {
  for (CellRow& row : rows) {
    if (row.cells[0].find(' ') == std::string::npos) continue;
    std::vector<std::string> words;
    for (const CellRow& part : split_cells(row.cells[0], ' ')) {
      std::ranges::copy_if(part.cells, std::back_inserter(words), std::not_fn(&std::string::empty));
    }
    if (!words.empty()) row.cells = std::move(words);
  }
}

}  // namespace

void add_table(std::string_view table, const std::string& column, LengthList& lengths) {
  const char separator = separator_of(table);
  std::vector<CellRow> rows = split_cells(table, separator);
  const auto json = std::ranges::find_if(rows, [](const CellRow& row) {
    return row.cells[0].starts_with('{') || row.cells[0].starts_with('[') || is_data(row);
  });
  require(json == rows.end() || json->cells[0].find_first_of("[{") != 0,
          "this looks like JSON with other text above it. Remove that text.");
  const auto first = rows.begin() + rows_above_data(rows, column);
  if (first == rows.end()) return;
  const bool has_header = first != rows.begin();
  if (separator == '\n') {
    split_words({first, rows.end()});
    if (has_header && first->cells.size() > 1 && rows.end() - first > 1)
      split_words({first - 1, first});
  }
  const Rows data(first, rows.end());
  require(has_header || column.empty(), "there is no header, so no column is named ", column, ".");
  if (has_header && (first[-1].cells.size() > 1 || !column.empty())) {
    add_column(first[-1], data, column, lengths);
  } else {
    add_list(data, separator, lengths);
  }
}

}  // namespace xray::checkpoint
