// Measures a right step once for each argument, and prints one line for each. The argument says
// what rank 1 does first. The first argument is the timeout in seconds.
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "tests/ddp/steps.hpp"

namespace {

std::string outcome(const std::string& mode, double timeout) {
  const auto step = [&](xray::Probe& model, const xray::Sequences& all, xray::Rank& rank) {
    if (mode == "wait") {
      rank.sum(0);
      pause();
    }
    if (rank.index() == 1) {
      if (mode == "throw") throw std::runtime_error("no such shard");
      if (mode == "kill") std::raise(SIGKILL);
      if (mode == "freeze") pause();
      if (mode == "skip") return;
    }
    steps::token_mean(model, all, rank);
    if (mode == "scale" && rank.index() == 1) {
      for (auto& parameter : model.parameters()) {
        if (parameter.grad().defined()) parameter.mutable_grad() *= 2;
      }
    }
  };
  xray::Ranks ranks{.timeout = std::chrono::duration<double>(timeout)};
  if (mode.starts_with("world=")) ranks.world = std::stoi(mode.substr(6));
  try {
    const xray::Report report = xray::measure_ddp(step, xray::default_lengths(), ranks);
    const xray::Verdict verdict = xray::check_token_mean(report);
    return (verdict.passed() ? "pass" : verdict.causes[0].id) + " on " +
           std::to_string(report.split().size());
  } catch (const std::exception& error) {
    const std::string message = error.what();
    return message.substr(0, message.find('\n'));
  }
}

}  // namespace

int main(int argc, char** argv) {
  for (int i = 2; i < argc; ++i) {
    std::cout << outcome(argv[i], std::strtod(argv[1], nullptr)) + "\n" << std::flush;
  }
}
