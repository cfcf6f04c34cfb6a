#include "tools/command/checkpoint/lengths.hpp"

#include <fstream>

#include "tools/command/checkpoint/about_file.hpp"
#include "tools/command/checkpoint/cells.hpp"
#include "tools/command/checkpoint/length_list.hpp"
#include "xray/report/json.hpp"
#include "xray/support/files.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;
using Json = nlohmann::json;

constexpr uintmax_t kMaxLengthsBytes = uintmax_t{64} << 20;
constexpr std::string_view kBlank = " \t\n";

/// Without a byte-order mark, and with \n for every line end. Only ASCII matters here, so UTF-16 is
/// narrowed rather than decoded.
std::string plain_text(std::string_view bytes) {
  const bool little = bytes.starts_with("\xff\xfe");
  const bool wide = little || bytes.starts_with("\xfe\xff");
  bytes.remove_prefix(wide ? 2 : bytes.starts_with("\xef\xbb\xbf") ? 3 : 0);
  std::string plain;
  char before = 0;
  for (size_t i = 0; i + wide < bytes.size(); i += 1 + wide) {
    const char c = !wide                                               ? bytes[i]
                   : bytes[i + little] == 0 && bytes[i + !little] >= 0 ? bytes[i + !little]
                                                                       : '?';
    if (c != '\n' || before != '\r') plain += c == '\r' ? '\n' : c;
    before = c;
  }
  require(plain.find('\0') == std::string::npos,
          "this is not a text file. Save the lengths as text, CSV or JSON, in UTF-8.");
  return plain;
}

void add_json(std::string_view json, LengthList& lengths) {
  // JSON Lines has a whole value on its first line, and more after it.
  const size_t first_end = json.find('\n', json.find_first_not_of(kBlank));
  const std::string_view first = json.substr(0, first_end);
  const bool closed =
      std::string_view("]}").find(first[first.find_last_not_of(kBlank)]) != std::string_view::npos;
  if (!closed || json.find_first_not_of(kBlank, first_end) == std::string_view::npos ||
      !Json::accept(first)) {
    const Json whole = parse_json(json);
    if (!whole.is_array()) return lengths.add(whole, "item 1", /*is_whole_file=*/true);
    size_t number = 0;
    for (const Json& row : whole) lengths.add(row, "item " + std::to_string(++number));
    return;
  }
  for (size_t number = 1; !json.empty(); ++number) {
    const std::string_view line = json.substr(0, json.find('\n'));
    json.remove_prefix(std::min(line.size() + 1, json.size()));
    if (line.find_first_not_of(kBlank) == std::string_view::npos) continue;
    const std::string where = "line " + std::to_string(number);
    lengths.add(about_file(where, [&] { return parse_json(line); }), where);
  }
}

std::vector<int64_t> values_of(const LengthList& lengths) {
  require(!lengths.values().empty(), "there are no lengths. Give numbers such as 5,9,3.");
  return lengths.values();
}

/// For a pipe or a terminal, whose size is not known until it ends.
std::string read_stream(const std::filesystem::path& path) {
  std::ifstream stream(path, std::ios::binary);
  require(stream.is_open(), "cannot read ", path.string(), ".");
  std::string bytes;
  for (char c = 0; bytes.size() <= kMaxLengthsBytes && stream.get(c);) bytes += c;
  require(bytes.size() <= kMaxLengthsBytes, path.string(), " has more than the limit of ",
          kMaxLengthsBytes, " bytes.");
  return bytes;
}

}  // namespace

std::vector<int64_t> parse_lengths(std::string_view bytes, const std::string& column) {
  const std::string plain = plain_text(bytes);
  const size_t start = plain.find_first_not_of(kBlank);
  LengthList lengths(column);
  if (start != std::string::npos && (plain[start] == '[' || plain[start] == '{')) {
    add_json(plain, lengths);
  } else {
    add_table(plain, lengths);
  }
  return values_of(lengths);
}

std::vector<int64_t> load_lengths(const std::filesystem::path& path, const std::string& column) {
  std::error_code ignored;
  const bool is_stream = std::filesystem::is_other(path, ignored);
  const std::string bytes = is_stream ? read_stream(path) : read_file(path, kMaxLengthsBytes);
  return about_file(path, [&] { return parse_lengths(bytes, column); });
}

std::vector<int64_t> parse_length_list(std::string_view value) {
  const std::string list = plain_text(value);
  if (list.starts_with('[')) return parse_lengths(list);
  LengthList lengths("");
  size_t number = 0;
  for (const CellRow& row : split_cells(list, separator_of(list))) {
    for (const std::string& cell : row.cells) {
      add_list_item(cell, "item " + std::to_string(++number), lengths);
    }
  }
  return values_of(lengths);
}

}  // namespace xray::checkpoint
