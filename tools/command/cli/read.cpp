// `read`: the weights that a trainer gave the tokens of a plan, from the checkpoint that it saved.
#include <iostream>

#include "tools/command/checkpoint/judge.hpp"
#include "tools/command/cli/command.hpp"
#include "xray/support/require.hpp"
#include "xray/verdict/message.hpp"

namespace xray::cli {
namespace {

struct {
  std::string folder;
  std::string trained;
  checkpoint::Training training;
  checkpoint::Intent intent;
  std::optional<std::string> optimizer;
  std::optional<double> eps;
  std::optional<std::string> objective;
  std::optional<double> label_smoothing;
  std::optional<double> z_loss;
  std::optional<double> temperature;
  std::optional<std::string> precision;
  bool json = false;
} given;

checkpoint::Training training() {
  checkpoint::Training training = given.training;
  training.eps = given.eps.value_or(training.eps);
  if (given.precision) training.coarsest = detail::precision_named(*given.precision);
  if (const auto& name = given.optimizer) {
    detail::require(name == "sgd" || name == "adamw" || name == "adam",
                    "read: --optimizer must be sgd or adamw, but is ", *name, ".");
    training.optimizer = name == "sgd" ? checkpoint::Optimizer::sgd : checkpoint::Optimizer::adam;
  }
  return training;
}

checkpoint::Intent intent() {
  checkpoint::Intent intent = given.intent;
  intent.loss.temperature = given.temperature.value_or(1);
  intent.loss.label_smoothing = given.label_smoothing.value_or(0);
  intent.loss.z_loss = given.z_loss.value_or(0);
  intent.objective = given.objective.value_or(intent.objective);
  return intent;
}

ExitStatus read() {
  const checkpoint::Training declared = training();
  const checkpoint::Plan plan = checkpoint::load_plan(given.folder);
  auto [report, verdict, panel] =
      checkpoint::judge(plan, checkpoint::load_trained(plan, given.trained), declared, intent());
  panel.id = "checkpoint";
  panel.title = "The update in " + given.trained;
  if (given.json) std::cout << detail::export_json({panel});
  const std::string kept = verdict.passed() ? "" : detail::keep_panel(panel);
  if (verdict.outcome == Outcome::no_reading) {
    std::cerr << "No reading of " << given.trained << ".\n" << detail::cause_lines(verdict.causes);
    return kBadInput;
  }
  if (!given.json) {
    std::cout << (verdict.passed() ? "Pass: " : "Fail: ") << given.trained << "\n"
              << verdict.message << kept << "\n";
  }
  return verdict.passed() ? kAsExpected : kFinding;
}

const Register read_command(
    31,
    {"read",
     "Read each token's weight from a probe checkpoint after one update",
     {{"DIR", "The folder that `plan` made", &given.folder},
      {"TRAINED", "The folder or safetensors file that the trainer saved", &given.trained},
      {"--lr", "The update's learning rate. Without it, nothing passes", &given.training.rate},
      {"--optimizer", "sgd or adamw (default: whichever the checkpoint shows)", &given.optimizer},
      {"--eps", "Adam's epsilon (default: 1e-8)", &given.eps},
      {"--objective", "token-mean (default), sequence-mean, token-sum or pure-rescaling",
       &given.objective},
      {"--label-smoothing", "The intended label smoothing", &given.label_smoothing},
      {"--z-loss", "The intended z-loss", &given.z_loss},
      {"--temperature", "The intended temperature", &given.temperature},
      {"--adds-bos", "The trainer puts a BOS before each row", &given.intent.adds_bos},
      {"--adds-eos", "The trainer puts a second EOS after each row", &given.intent.adds_eos},
      {"--precision", "float16 or bfloat16, if only the loss is computed in it", &given.precision},
      {"--tolerance", "Replaces the tolerance that follows from the types",
       &given.intent.tolerance},
      {"--json", "Print the result as an export, which `page` draws", &given.json}},
     read});

}  // namespace
}  // namespace xray::cli
