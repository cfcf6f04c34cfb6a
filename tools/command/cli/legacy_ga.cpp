#include <iostream>

#include "tools/command/cli/command.hpp"
#include "tools/command/cli/python_panels.hpp"
#include "xray/panels/exit_status.hpp"
#include "xray/support/files.hpp"
#include "xray/support/require.hpp"

namespace xray::cli {
namespace {

std::string output;
std::optional<std::string> interpreter;

ExitStatus run() {
  detail::require_writable(output);
  const auto panels = python_panels(interpreter.value_or("python3"), "trainer-accumulation");
  detail::require(panels.size() == 1,
                  "legacy-ga: that interpreter's token_xray has no accumulation scenario.");
  detail::write_file(output, detail::export_json(panels));
  std::cout << detail::panel_table(panels, false);
  return ExitStatus(detail::exit_status(panels));
}

const Register command(
    25, {"legacy-ga",
         "Write the gradient accumulation panel of an interpreter's transformers Trainer",
         {{"OUT.json", "Where to write it", &output},
          {"--python", "The interpreter (default: python3)", &interpreter}},
         run});

}  // namespace
}  // namespace xray::cli
