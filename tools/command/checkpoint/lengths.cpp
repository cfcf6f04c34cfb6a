#include "tools/command/checkpoint/lengths.hpp"

#include "tools/command/checkpoint/about_file.hpp"
#include "xray/report/json.hpp"
#include "xray/support/files.hpp"
#include "xray/tracing/layout.hpp"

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

/// Padding, where a mask shows it, is no part of a length.
Json length_in(const Json& row, const std::string& member) {
  if (!member.empty()) return row.value(member, Json());
  if (!row.contains("input_ids")) return row.value("length", Json());
  if (!row.at("input_ids").is_array()) return {};
  const auto mask = row.find("attention_mask");
  if (mask == row.end() || mask->size() != row.at("input_ids").size()) return row.at("input_ids");
  return mask->size() - std::count(mask->begin(), mask->end(), 0);
}

void add_row(const Json& row, const std::string& member, std::string_view place, size_t number,
             LengthList& lengths) {
  Json length = row.is_object() ? length_in(row, member) : row;
  if (row.is_object() && length.is_null()) {
    throw std::invalid_argument(
        text(place, " ", number, " has ",
             member.empty() ? "neither a list input_ids nor a length" : "no " + member,
             ". Text is not tokenized here; --column NAME reads another member."));
  }
  if (length.is_array() && std::ranges::all_of(length, &Json::is_number)) {
    length = length.size();
  }
  lengths.add(length.is_number() ? length.get<double>() : NAN, place, number, dump(length));
}

void add_json(std::string_view json, const std::string& member, LengthList& lengths) {
  // JSON Lines has a whole value on its first line, and more after it.
  const size_t first_end = json.find('\n', json.find_first_not_of(kBlank));
  const std::string_view first = json.substr(0, first_end);
  const bool closed =
      std::string_view("]}").find(first[first.find_last_not_of(kBlank)]) != std::string_view::npos;
  if (!closed || json.find_first_not_of(kBlank, first_end) == std::string_view::npos ||
      !Json::accept(first)) {
    const Json whole = parse_json(json);
    const Json& rows = whole.contains("lengths") ? whole.at("lengths") : whole;
    if (!rows.is_array()) return add_row(rows, member, "item", 1, lengths);
    size_t number = 0;
    for (const Json& row : rows) add_row(row, member, "item", ++number, lengths);
    return;
  }
  for (size_t number = 1; !json.empty(); ++number) {
    const std::string_view line = json.substr(0, json.find('\n'));
    json.remove_prefix(std::min(line.size() + 1, json.size()));
    if (line.find_first_not_of(kBlank) == std::string_view::npos) continue;
    const Json row = about_file("line " + std::to_string(number), [&] { return parse_json(line); });
    add_row(row, member, "line", number, lengths);
  }
}

}  // namespace

void LengthList::add(double length, std::string_view place, size_t number,
                     std::string_view written) {
  require(length >= 1 && std::isfinite(length) && length == std::trunc(length), place, " ", number,
          " has ", written.empty() ? "nothing" : written.substr(0, 40),
          " for a length, which must be a whole number of tokens, at least 1.");
  require(length <= kMaxTokens - tokens_, "one update holds at most ", kMaxTokens,
          " tokens, but the lengths pass that at ", place, " ", number,
          ". Give the lengths of one batch.");
  values.push_back(length);
  tokens_ += values.back();
}

std::vector<int64_t> parse_lengths(std::string_view bytes, const std::string& column) {
  const std::string plain = plain_text(bytes);
  const size_t start = plain.find_first_not_of(kBlank);
  LengthList lengths;
  if (start != std::string::npos && (plain[start] == '[' || plain[start] == '{')) {
    add_json(plain, column, lengths);
  } else {
    add_table(plain, column, lengths);
  }
  require(!lengths.values.empty(), "there are no lengths. Give numbers such as 5,9,3.");
  return std::move(lengths.values);
}

std::vector<int64_t> load_lengths(const std::filesystem::path& path, const std::string& column) {
  const std::string bytes = read_file(path, kMaxLengthsBytes);
  return about_file(path, [&] { return parse_lengths(bytes, column); });
}

}  // namespace xray::checkpoint
