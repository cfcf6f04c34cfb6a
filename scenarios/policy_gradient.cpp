// The GRPO family, written from its papers, and the ways in which its normalisers go wrong.
#include <torch/torch.h>

#include "scenarios/completion_batch.hpp"
#include "scenarios/scenario.hpp"

namespace xray::scenarios {
namespace {

using detail::Expectation;
using detail::Panel;
using intended::trl_grpo;

/// The sizes of the default batch, which has two groups of four completions.
constexpr double kRows = 8;
constexpr double kTokens = 41;
const std::vector<double> kLengths{3, 7, 2, 5, 12, 4, 6, 2};
constexpr int kMaxLength = 16;

/// Turns a micro-batch's token losses and mask into its part of the update's loss.
using Reduction = torch::Tensor (*)(const torch::Tensor& losses, const torch::Tensor& mask);

torch::Tensor grpo(const torch::Tensor& losses, const torch::Tensor& mask) {
  return ((losses * mask).sum(1) / mask.sum(1)).sum() / kRows;
}
torch::Tensor bnpo(const torch::Tensor& losses, const torch::Tensor& mask) {
  return (losses * mask).sum() / mask.sum() / 2;
}
torch::Tensor dapo(const torch::Tensor& losses, const torch::Tensor& mask) {
  return (losses * mask).sum() / kTokens;
}
torch::Tensor dr_grpo(const torch::Tensor& losses, const torch::Tensor& mask) {
  return (losses * mask).sum() / (kRows * kMaxLength);
}
torch::Tensor by_share_of_rows(const torch::Tensor& losses, const torch::Tensor& mask) {
  return (losses * mask).sum() / mask.sum() * (mask.size(0) / kRows);
}
torch::Tensor without_mask(const torch::Tensor& losses, const torch::Tensor&) {
  return losses.sum() / kTokens;
}

struct Loop {
  Reduction reduce;
  bool scales_rewards = true;
  bool by_sequence = false;
  /// Where each micro-batch starts, and where the last one ends.
  std::vector<int> cuts{0, 3, 8};

  void operator()(Probe& model, const Samples& samples) const {
    const torch::Tensor advantages = group_advantages(samples.rows, 4, scales_rewards);
    for (size_t k = 0; k + 1 < cuts.size(); ++k) {
      const CompletionBatch batch(std::span(samples.rows).subspan(cuts[k], cuts[k + 1] - cuts[k]));
      torch::Tensor log_ratio = batch.log_probs(model) - batch.log_probs(samples.old_policy);
      if (by_sequence) log_ratio = (log_ratio * batch.mask).sum(1, true) / batch.mask.sum(1, true);
      reduce(clipped_loss(log_ratio.exp(), advantages.slice(0, cuts[k], cuts[k + 1])), batch.mask)
          .backward();
    }
  }
};

Panel passes(const Loop& loop, const intended::TrlGrpo& config, bool off_policy) {
  const auto [report, meant] =
      measure_samples(loop, rollout_groups(trl_grpo(config), {.off_policy = off_policy}));
  return detail::weight_panel(report, meant, Expectation{});
}

/// The loop must read as `cause`, with row i at factor(i) times its intended weights.
Panel fails(const Loop& loop, const SampleBatch& batch, const std::string& cause,
            const std::function<double(size_t)>& factor) {
  const auto [report, meant] = measure_samples(loop, batch);
  Weights weights = meant.weights;
  for (size_t i = 0; i < weights.size(); ++i) {
    for (double& weight : weights[i]) weight *= factor(i);
  }
  return detail::weight_panel(report, meant, Expectation{cause, weights});
}

std::vector<Scenario> references() {
  std::vector<Scenario> all;
  for (const auto& [type, reduce] : std::vector<std::pair<std::string, Reduction>>{
           {"grpo", grpo}, {"bnpo", bnpo}, {"dapo", dapo}, {"dr_grpo", dr_grpo}}) {
    const bool scaled = type != "dr_grpo";
    const intended::TrlGrpo config{.loss_type = type,
                                   .scale_rewards = scaled ? "group" : "none",
                                   .max_completion_length = kMaxLength};
    for (const bool off : {false, true}) {
      all.push_back(
          right((scaled ? type : "dr-grpo") + (off ? "-off-policy" : "-on-policy"),
                type + (off ? " with ratios on both sides of the clip range" : " on policy"),
                [=, loop = Loop{reduce, scaled}] { return passes(loop, config, off); }));
    }
  }
  all.push_back(right("gspo", "GSPO: one ratio and one clip for each completion", [] {
    return passes({.reduce = grpo, .by_sequence = true},
                  {.loss_type = "grpo", .importance_sampling_level = "sequence"}, true);
  }));
  return all;
}

/// The first 3 rows hold 12 tokens, and the other 5 hold 29.
double microbatch_tokens(size_t row) { return row < 3 ? 12 : 29; }

Panel generation_tokens() {
  const intended::PolicyGradient token_mean{.name = "dapo"};
  return fails({.reduce = dapo, .cuts = {0, 2, 4}},
               rollout_groups(token_mean, {.split = {{{0, 1}, {2, 3}}}}), "generation-tokens",
               [](size_t) { return 17 / kTokens; });
}

Panel sample_share() {
  return fails({by_share_of_rows}, rollout_groups(trl_grpo()), "sample-share",
               [](size_t i) { return kTokens * (i < 3 ? 3 : 5) / (kRows * microbatch_tokens(i)); });
}

Panel gspo_by_token() {
  const auto gspo = trl_grpo({.loss_type = "grpo", .importance_sampling_level = "sequence"});
  return fails({.reduce = dapo, .by_sequence = true}, rollout_groups(gspo, {.off_policy = true}),
               "loss-dapo", [](size_t i) { return kRows * kLengths[i] / kTokens; });
}

Panel bnpo_for_dapo() {
  return fails({bnpo}, rollout_groups(trl_grpo(), {.off_policy = true}), "loss-bnpo",
               [](size_t i) { return kTokens / (2 * microbatch_tokens(i)); });
}

Panel dr_grpo_scaled() {
  const auto meant = trl_grpo(
      {.loss_type = "dr_grpo", .scale_rewards = "none", .max_completion_length = kMaxLength});
  return fails({dr_grpo}, rollout_groups(meant, {.rewards = {{1, 0, 0, 0}, {0, 4, 4, 4}}}),
               "advantage-scale", [](size_t i) { return 1 / ((i < 4 ? 0.5 : 2) + 1e-4); });
}

Panel padding_scored() {
  return fails({without_mask}, rollout_groups(trl_grpo()), "padding-targets",
               [](size_t) { return 1; });
}

const Register right_registered(61, references());
const Register wrong_registered(
    62, {wrong("dapo-generation-tokens", "dapo divided by a generation batch of two updates",
               generation_tokens),
         wrong("dapo-sample-share", "Micro-batch token means joined by their share of rows",
               sample_share),
         wrong("gspo-by-token", "GSPO's sequence losses summed as a token mean", gspo_by_token),
         wrong("dapo-as-bnpo", "dapo normalised in each micro-batch", bnpo_for_dapo),
         wrong("dr-grpo-scaled", "Dr. GRPO that still divides by the group's deviation",
               dr_grpo_scaled),
         wrong("dapo-padding-scored", "dapo without the mask after EOS", padding_scored)});

}  // namespace
}  // namespace xray::scenarios
