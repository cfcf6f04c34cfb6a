#include "tools/command/checkpoint/length_list.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "tools/command/checkpoint/about_file.hpp"
#include "xray/report/json.hpp"
#include "xray/support/files.hpp"
#include "xray/tracing/layout.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;
using Json = nlohmann::json;

/// As plain_name writes them. "tokens" is not here, since it may hold a length or a list of ids.
constexpr std::array<std::string_view, 12> kLengthNames{
    "length",      "lengths",   "len",     "seqlen",     "seqlength",   "sequencelength",
    "totaltokens", "numtokens", "ntokens", "tokencount", "tokenlength", "lengthtokens"};
/// A column of this name beside the lengths makes the table a histogram.
constexpr std::array<std::string_view, 4> kCountNames{"count", "counts", "freq", "frequency"};
constexpr size_t kShownCharacters = 40;

bool names_lengths(std::string_view name) {
  return std::ranges::count(kLengthNames, plain_name(name)) > 0;
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::string shown(const Json& value) {
  const std::string written = value.is_string() ? value.get<std::string>() : dump(value);
  return written.empty() ? "nothing" : written.substr(0, kShownCharacters);
}

/// The number or list that a string holds. Any other value stays as it is.
Json decoded(const Json& value, const std::string& where) {
  if (!value.is_string()) return value;
  const auto& cell = value.get_ref<const std::string&>();
  if (!cell.starts_with('[')) {
    require_ungrouped(cell, where);
    const double number = number_in(cell);
    // Anything else stays as it was written, for the error that follows.
    return number >= 1 && std::isfinite(number) ? Json(number) : value;
  }
  require(cell.find("...") == std::string::npos, where,
          " has a list that was shortened with \"...\". Save the rows as JSON Lines.");
  // NumPy writes [4 5 6], without commas.
  std::string list;
  bool after_space = false;
  for (const char c : cell) {
    const bool is_space = c == ' ' || c == '\n';
    if (after_space && is_digit(c) && is_digit(list.back())) list += ',';
    if (!is_space) list += c;
    after_space = is_space;
  }
  return about_file(where, [&] { return parse_json(list); });
}

int64_t as_length(const Json& value, const std::string& where) {
  const double length = value.is_number() ? value.get<double>() : NAN;
  if (!(length >= 1 && length == std::trunc(length))) {
    throw std::invalid_argument(
        text(where, " has ", shown(value),
             " for a length, which must be a whole number of tokens, at least 1."));
  }
  // Anything larger is refused when it is added.
  return static_cast<int64_t>(std::min<double>(length, kMaxTokens + 1));
}

/// `mask` is null or has a flag for each id. Padding is no part of a length.
int64_t count_ids(const Json& ids, const Json& mask, const std::string& where) {
  if (!ids.is_array() || !std::ranges::all_of(ids, &Json::is_number)) {
    throw std::invalid_argument(text(where, " has ", shown(ids), " for a list of token ids."));
  }
  if (mask.is_null()) return as_length(ids.size(), where);
  const auto is_flag = [](const Json& flag) { return flag.is_boolean() || flag.is_number(); };
  require(mask.is_array() && mask.size() == ids.size() && std::ranges::all_of(mask, is_flag), where,
          " has an attention mask that is not a 0 or 1 for each of its ", ids.size(), " ids.");
  const auto is_real = [](const Json& flag) { return flag != 0 && flag != false; };
  return as_length(std::ranges::count_if(mask, is_real), where);
}

/// The attention mask that goes with the member `name`, or null. That of chosen_input_ids is
/// chosen_attention_mask.
Json mask_for(const Json& row, const std::string& name, const Json& ids, const std::string& where) {
  const std::string plain = plain_name(name);
  const size_t at = plain.find("inputids");
  const std::string wanted = (at == std::string::npos ? "" : plain.substr(0, at)) + "attentionmask";
  for (const auto& [other, value] : row.items()) {
    if (plain_name(other) != wanted) continue;
    Json mask = decoded(value, where);
    // A list such as prompt_ids is not what a mask of another length describes.
    if (at != std::string::npos || mask.size() == ids.size()) return mask;
  }
  return nullptr;
}

std::vector<int64_t> lengths_in_member(const Json& row, const std::string& name,
                                       const std::string& where, bool is_whole_file) {
  const Json value = decoded(row.at(name), where);
  require(!value.is_object(), where, " has an object for ", name,
          ". From pandas, save with orient=\"records\".");
  if (!value.is_array()) return {as_length(value, where)};

  std::vector<int64_t> lengths;
  if (names_lengths(name)) {
    for (const Json& item : value) lengths.push_back(as_length(decoded(item, where), where));
    return lengths;
  }
  const Json mask = mask_for(row, name, value, where);
  if (value.empty() || !value.front().is_array()) {
    require(!is_whole_file || plain_name(name).ends_with("ids"), "the list ", name,
            " could be lengths or the ids of one row. Name it length or input_ids.");
    return {count_ids(value, mask, where)};
  }
  require(mask.is_null() || (mask.is_array() && mask.size() == value.size()), where,
          " has an attention mask that does not have a row for each of the ", value.size(),
          " rows of ", name, ".");
  for (size_t i = 0; i < value.size(); ++i) {
    lengths.push_back(count_ids(value[i], mask.is_null() ? mask : mask[i], where));
  }
  return lengths;
}

}  // namespace

std::string plain_name(std::string_view name) {
  std::string plain;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0) plain += static_cast<char>(std::tolower(c));
  }
  return plain.empty() ? std::string(name) : plain;
}

double number_in(std::string text) {
  if (text.starts_with('+')) text.erase(0, 1);
  std::ranges::replace(text, ',', '.');
  double value = NAN;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, value).ptr == end ? value : NAN;
}

void require_ungrouped(std::string_view text, const std::string& where) {
  std::string shape(text);
  std::ranges::replace_if(shape, is_digit, '0');
  std::ranges::replace_if(shape, [](char c) { return c == '.' || c == ' '; }, ',');
  // 128,256,512 is no length, since it is far above the limit.
  for (const std::string_view grouped : {"0,000", "00,000", "000,000", "0,000,000"}) {
    if (shape != grouped) continue;
    throw std::invalid_argument(detail::text(
        where, " has ", text,
        ", which can be read in two ways. Write one length on each line, without a separator for "
        "thousands."));
  }
}

bool LengthList::reads(std::string_view name) const {
  const std::string plain = plain_name(name);
  if (!column_.empty()) return plain == plain_name(column_);
  return plain == "inputids" || plain == "tokens" || names_lengths(plain);
}

std::vector<int64_t> LengthList::lengths_in_object(const Json& row, const std::string& where,
                                                   bool is_whole_file) const {
  std::string first;
  std::vector<int64_t> lengths;
  for (const auto& [name, value] : row.items()) {
    const std::string plain = plain_name(name);
    require(!column_.empty() || std::ranges::count(kCountNames, plain) == 0, where, " has a ", name,
            ", as a histogram does. Give one row for each sequence, or choose with --column NAME.");
    if (!reads(name)) continue;
    require(!column_.empty() || plain != "inputids" || decoded(value, where).is_array(), where,
            " has ", shown(value), " for ", name,
            ", which is no list. If it is a length, say so with --column ", name, ".");
    std::vector<int64_t> found = lengths_in_member(row, name, where, is_whole_file);
    require(first.empty() || found == lengths, where, " gives different lengths in ", first,
            " and ", name, ". Choose one with --column NAME.");
    first = name;
    lengths = std::move(found);
  }
  require(!first.empty(), where, " has ",
          column_.empty() ? "neither input_ids nor a length" : "no " + column_,
          ". Text is not tokenized here; --column NAME reads another member.");
  return lengths;
}

void LengthList::add(const Json& row, const std::string& where, bool is_whole_file) {
  std::vector<int64_t> lengths;
  if (row.is_object()) {
    lengths = lengths_in_object(row, where, is_whole_file);
  } else {
    require(column_.empty(), where, " has no names, so nothing in it is named ", column_, ".");
    const Json value = decoded(row, where);
    lengths = {value.is_array() ? count_ids(value, nullptr, where) : as_length(value, where)};
  }
  for (const int64_t length : lengths) {
    tokens_ += length;
    if (tokens_ > kMaxTokens) {
      throw std::invalid_argument(text("one update holds at most ", kMaxTokens,
                                       " tokens, but the lengths pass that at ", where,
                                       ". Give the lengths of one batch."));
    }
    values_.push_back(length);
  }
}

}  // namespace xray::checkpoint
