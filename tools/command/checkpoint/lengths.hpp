// Sequence lengths, from files as people save them. docs/lengths.md lists the forms.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace xray::checkpoint {

/// Reads a list of numbers, a table, JSON or JSON Lines. `column` names the table's column or the
/// rows' member, if the usual names do not settle it. Throws std::invalid_argument, naming the
/// line, for anything that can be read in two ways.
std::vector<int64_t> parse_lengths(std::string_view bytes, const std::string& column = "");

/// `path` may also be a pipe, such as /dev/stdin.
std::vector<int64_t> load_lengths(const std::filesystem::path& path,
                                  const std::string& column = "");

/// Reads the value of --lengths. Here a comma always separates lengths, so 128,256 is two.
std::vector<int64_t> parse_length_list(std::string_view value);

}  // namespace xray::checkpoint
