// Delimited text as rows of cells.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace xray::checkpoint {

struct CellRow {
  size_t line = 0;
  /// Without quotes and outer spaces. The last one is not empty.
  std::vector<std::string> cells;
};

/// The first of semicolon, tab, comma and bar that stands outside quotes and comments, in the first
/// row that has a digit and any of them; one that the header has too comes first. Otherwise a line
/// end, so that each line is one cell.
char separator_of(std::string_view table);

/// Quotes work as in RFC 4180. Empty rows and lines that begin with "# " are left out.
std::vector<CellRow> split_cells(std::string_view table, char separator);

}  // namespace xray::checkpoint
