// What reading a large group costs, against the step alone.
#include <torch/torch.h>

#include "scenarios/completion_batch.hpp"
#include "tools/develop/bench/bench.hpp"

namespace xray::bench {
namespace {

void group_of_64() {
  std::vector<int> lengths(64);
  for (int i = 0; i < 64; ++i) lengths[i] = 16 + i * 37 % 496;
  const SampleBatch batch =
      rollout_groups(intended::trl_grpo(), {.lengths = {lengths}, .off_policy = true});
  double in_step = 0;
  const auto step = [&](Probe& model, const Samples& samples) {
    in_step = seconds(
        [&] {
          const scenarios::CompletionBatch rows(samples.rows);
          const auto ratio = (rows.log_probs(model) - rows.log_probs(samples.old_policy)).exp();
          const auto losses =
              scenarios::clipped_loss(ratio, scenarios::group_advantages(samples.rows, 64));
          ((losses * rows.mask).sum() / rows.mask.sum()).backward();
        },
        1);
  };
  Verdict verdict;
  const double whole = seconds(
      [&] {
        const auto [report, meant] = measure_samples(step, batch);
        verdict = check_weights(report, meant);
      },
      1);
  if (!verdict.passed()) throw std::runtime_error(verdict.message);
  print("dapo on a group of 64, off policy", whole, "s");
  print("the same over the step alone", whole / in_step, "x");
  print("largest error of w·N", verdict.max_deviation, "", "1e-9");
}

const Register registered("rollouts", group_of_64);

}  // namespace
}  // namespace xray::bench
