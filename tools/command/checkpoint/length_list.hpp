// Turns the values of a file into lengths, by the same rules for JSON and for tables.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace xray::checkpoint {

/// A name's ASCII letters and digits in lower case, or all of a name that has none.
std::string plain_name(std::string_view name);

/// NaN unless the text is one number, which may be written 5, 5.0, 5,0 or 5e0.
double number_in(std::string text);

/// Throws for "1,024", "1 024" or "1.000": a thousand to some, and a list or a fraction to others.
void require_ungrouped(std::string_view text, const std::string& where);

/// Each `where` is such as "line 3", for errors. A value may be a string, as in a table's cell,
/// that holds a number or a list.
class LengthList {
 public:
  /// `column` is the name that the user chose, or empty.
  explicit LengthList(std::string column) : column_(std::move(column)) {}

  const std::string& column() const { return column_; }
  const std::vector<int64_t>& values() const { return values_; }

  /// Whether lengths are read from a column or member of this name.
  bool reads(std::string_view name) const;

  /// Adds a length, a list of ids, or an object with a member that reads() accepts. `is_whole_file`
  /// says that the object is the only one, so that its members may be whole columns.
  void add(const nlohmann::json& row, const std::string& where, bool is_whole_file = false);

 private:
  std::vector<int64_t> lengths_in_object(const nlohmann::json& row, const std::string& where,
                                         bool is_whole_file) const;

  std::string column_;
  std::vector<int64_t> values_;
  int64_t tokens_ = 0;
};

/// Adds one of several numbers on a line. Throws for 024, which is what 1,024 splits into.
void add_list_item(const std::string& item, const std::string& where, LengthList& lengths);

/// Adds a list of numbers or a table with a header. Lines end in \n.
void add_table(std::string_view table, LengthList& lengths);

}  // namespace xray::checkpoint
