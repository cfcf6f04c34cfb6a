#include <CLI/CLI.hpp>
#include <iostream>
#include <map>

#include "tools/command/cli/command.hpp"
#include "xray/support/version.hpp"

namespace xray::cli {
namespace {

std::multimap<int, Command>& commands() {
  static std::multimap<int, Command> registered;
  return registered;
}

void add_argument(CLI::App& app, const Argument& argument) {
  std::visit(
      [&]<class Value>(Value* value) {
        if constexpr (std::is_same_v<Value, bool>) {
          app.add_flag(argument.name, *value, argument.help);
        } else {
          app.add_option(argument.name, *value, argument.help)
              ->check([](const std::string& given) { return given.empty() ? "it is empty." : ""; })
              ->required(!argument.name.starts_with('-'));
        }
      },
      argument.value);
}

int run(int argc, char** argv) {
  CLI::App app("Checks the weight that a training step gives each token.", "token-xray");
  app.set_version_flag("--version", "token-xray " + detail::version());
  app.footer("Exit status: 0 as expected, 1 a finding, 2 bad input or no reading.");
  app.require_subcommand(0, 1);
  for (const auto& [place, command] : commands()) {
    CLI::App* subcommand = app.add_subcommand(command.name, command.help);
    for (const Argument& argument : command.arguments) add_argument(*subcommand, argument);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kAsExpected : kBadInput;
  }
  for (const auto& [place, command] : commands()) {
    if (!app.got_subcommand(command.name)) continue;
    const ExitStatus status = command.run();
    if (!std::cout.flush()) throw std::runtime_error("cannot write to standard output.");
    return status;
  }
  std::cerr << app.help();
  return kBadInput;
}

}  // namespace

Register::Register(int place, Command command) { commands().emplace(place, std::move(command)); }

}  // namespace xray::cli

int main(int argc, char** argv) {
  try {
    return xray::cli::run(argc, argv);
  } catch (const std::exception& error) {
    std::cerr << "token-xray: " << error.what() << '\n';
    return xray::cli::kBadInput;
  }
}
