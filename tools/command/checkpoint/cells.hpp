// Delimited text as rows of cells.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace xray::checkpoint {

struct CellRow {
  size_t line = 0;
  /// Without quotes and outer spaces. Empty cells at the end are left out.
  std::vector<std::string> cells;
  /// How many cells there were, with those empty ones.
  size_t width = 0;
};

/// The first of tab, semicolon, bar, comma and space that the line has outside quotes. Without any
/// it is a line end, so that each line is one cell.
char separator_of(std::string_view line);

/// Quotes work as in RFC 4180. Empty rows and lines that begin with "# " are left out. A run of
/// spaces is one separator. `first_line` is the number of the line at which the text begins.
std::vector<CellRow> split_cells(std::string_view table, char separator, size_t first_line = 1);

}  // namespace xray::checkpoint
