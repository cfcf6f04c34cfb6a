// `page`: a saved report or an export as one HTML file.
#include "tools/command/page/page.hpp"

#include <iostream>

#include "tools/command/cli/command.hpp"
#include "xray/saved/saved.hpp"
#include "xray/support/files.hpp"
#include "xray/support/require.hpp"

namespace xray::cli {
namespace {

namespace fs = std::filesystem;

struct {
  std::string in;
  std::string out;
  std::optional<std::string> objective;
} given;

std::string read_export() {
  const std::string json = detail::read_file(given.in);
  try {
    return detail::saved_as_export(json, fs::path(given.in).filename().string(), given.objective);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(detail::text(given.in, ": ", error.what()));
  }
}

ExitStatus write_page() {
  std::error_code missing;
  // `page reports/*.json` must not replace the second report with a page of the first.
  detail::require(
      fs::path(given.out).extension() != ".json" && !fs::equivalent(given.in, given.out, missing),
      "the page would be written over ", given.out,
      ". Give it a name of its own, ending in .html.");
  detail::require_writable(given.out);
  detail::write_file(given.out, page::html(read_export()));
  std::cerr << "Wrote " << given.out << ". Open it in a browser.\n";
  return kAsExpected;
}

const Register page_command(
    20, {"page",
         "Turn a saved report or an export into one self-contained page",
         {{"IN.json", "A saved report or an export", &given.in},
          {"OUT.html", "The page to write", &given.out},
          {"--objective",
           "What a saved report of weights is compared with: token-mean, sequence-mean or "
           "pure-rescaling. Default: its own objective, or else token-mean",
           &given.objective}},
         write_page});

}  // namespace
}  // namespace xray::cli
