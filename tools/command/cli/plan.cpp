// `plan`: a probe checkpoint for a trainer that cannot import this library.
#include <algorithm>
#include <iostream>
#include <numeric>

#include "tools/command/checkpoint/about_file.hpp"
#include "tools/command/checkpoint/folder.hpp"
#include "tools/command/checkpoint/lengths.hpp"
#include "tools/command/cli/command.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray::cli {
namespace {

struct {
  std::string folder;
  std::optional<std::string> lengths;
  std::optional<std::string> lengths_from;
  std::optional<std::string> column;
} given;

std::vector<int64_t> chosen_lengths() {
  detail::require(!given.lengths || !given.lengths_from,
                  "plan: give --lengths or --lengths-from, not both.");
  detail::require(!given.column || given.lengths_from, "plan: --column needs --lengths-from.");
  if (given.lengths_from) {
    return checkpoint::load_lengths(*given.lengths_from, given.column.value_or(""));
  }
  if (!given.lengths) return default_lengths().values();
  return checkpoint::about_file("--lengths",
                                [] { return checkpoint::parse_length_list(*given.lengths); });
}

/// As one word of a shell command.
std::string shell_word(const std::string& path) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-./").find(c) != std::string_view::npos;
  };
  std::string word = path.starts_with('-') ? "./" : "";
  if (std::ranges::all_of(path, plain)) return word + path;
  for (const char c : path) word += c == '\'' ? "'\\''" : std::string(1, c);
  return "'" + word + "'";
}

ExitStatus plan() {
  const std::vector<int64_t> lengths = chosen_lengths();
  const std::filesystem::path folder = given.folder;
  checkpoint::write_folder(folder, checkpoint::make_plan(lengths));
  const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
  const std::string rows = detail::counted(std::ssize(lengths), "row");
  std::cout << "Wrote a probe model, its tokenizer and " << rows << " (" << tokens << " tokens, "
            << detail::counted(tokens - std::ssize(lengths), "target") << ") to " << given.folder
            << ".\n\n"
            << "1. Train it with your own command:\n"
            << "     model    " << given.folder << ", with every parameter trainable (no LoRA)\n"
            << "     data     " << (folder / "data.jsonl").string()
            << ", by input_ids or text; the longest row has " << std::ranges::max(lengths)
            << " tokens\n"
            << "     update   one update over all rows, no warm-up, with SGD or AdamW\n"
            << "     batch    batch size × accumulation steps × devices = " << lengths.size()
            << "\n"
            << "2. Save the model as safetensors, in another folder, TRAINED.\n"
            << "3. token-xray read " << shell_word(given.folder) << " TRAINED --lr LEARNING_RATE\n";
  return kAsExpected;
}

const Register plan_command(
    30, {"plan",
         "Make a probe checkpoint and its data, for any trainer to train on",
         {{"DIR", "A new or empty folder", &given.folder},
          {"--lengths", "Tokens in each row, such as 5,9,3", &given.lengths},
          {"--lengths-from", "A file of lengths: text, CSV, a JSON array or JSON Lines",
           &given.lengths_from},
          {"--column", "The column or member of that file that holds them", &given.column}},
         plan});

}  // namespace
}  // namespace xray::cli
