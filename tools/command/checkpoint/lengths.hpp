// Sequence lengths, from files as people save them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace xray::checkpoint {

/// Reads a list of numbers, a table, a JSON array, or JSON Lines with `input_ids` or `length`.
/// `column` names the table's column or the rows' member, if the usual names do not settle it.
/// Throws std::invalid_argument, naming the line, for anything doubtful.
std::vector<int64_t> parse_lengths(std::string_view bytes, const std::string& column = "");
std::vector<int64_t> load_lengths(const std::filesystem::path& path,
                                  const std::string& column = "");

/// Checks each length as it is read, so that an error can name its line.
class LengthList {
 public:
  /// `place` is "line" or "item", and `written` the value as the file has it.
  void add(double length, std::string_view place, size_t number, std::string_view written);
  std::vector<int64_t> values;

 private:
  int64_t tokens_ = 0;
};

/// Numbers with any common separator, or a table with a header. Lines end in \n.
void add_table(std::string_view table, const std::string& column, LengthList& lengths);

}  // namespace xray::checkpoint
