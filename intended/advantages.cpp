#include <algorithm>
#include <span>

#include "intended/rows.hpp"
#include "token_xray/policy_gradient.hpp"

namespace xray::intended {
namespace {

/// The mean and deviation of the values that are not missing. Welford's update gives equal values
/// exactly their mean, and a deviation of exactly 0.
struct Statistics {
  int count = 0;
  double mean = 0;
  double deviation = 0;

  Statistics(std::span<const double> values, bool unbiased) {
    double squares = 0;
    for (const double value : values) {
      if (std::isnan(value)) continue;
      const double step = value - mean;
      mean += step / ++count;
      squares += step * (value - mean);
    }
    if (count > 1) deviation = std::sqrt(squares / (count - (unbiased ? 1 : 0)));
  }
};

double centred(Advantage::Baseline baseline, double reward, const Statistics& group,
               const Statistics& batch) {
  if (baseline == Advantage::Baseline::none) return reward;
  if (baseline == Advantage::Baseline::batch_mean) return reward - batch.mean;
  if (baseline == Advantage::Baseline::group_mean) return reward - group.mean;
  return group.count > 1 ? (reward - group.mean) * group.count / (group.count - 1) : NAN;
}

void divide(std::span<double> values, double deviation, double epsilon) {
  require(deviation + epsilon > 0,
          "advantages: equal rewards have no deviation, and epsilon is 0, so the advantage is 0/0. "
          "Give rewards that differ, or a positive epsilon.");
  for (double& value : values) value /= deviation + epsilon;
}

}  // namespace

std::vector<double> advantages(const Advantage& advantage, const std::vector<double>& rewards,
                               const std::vector<int>& group_sizes) {
  using Scale = Advantage::Scale;
  require(advantage.epsilon >= 0 && std::isfinite(advantage.epsilon),
          "advantages: epsilon must be finite and at least 0, but is ", advantage.epsilon, ".");
  require(std::ranges::none_of(rewards, [](double reward) { return std::isinf(reward); }),
          "advantages: a reward is infinite. Rewards are finite, or NaN where one is missing.");

  const Statistics batch(rewards, advantage.unbiased);
  std::vector<double> result = rewards;
  size_t first = 0;
  for (const int size : detail::group_sizes_of("advantages", group_sizes, rewards.size())) {
    require(size > 1 || advantage.groups_of_one, "advantages: completion ", first,
            " is a group of one, which has nothing to be compared with. Give each prompt at least "
            "2 completions.");
    const std::span<double> members = std::span(result).subspan(first, size);
    const Statistics group(members, advantage.unbiased);
    if (size > 1) {
      for (double& value : members) value = centred(advantage.baseline, value, group, batch);
    }
    if (advantage.scale == Scale::group) {
      divide(members, size > 1 ? group.deviation : 1, advantage.epsilon);
    }
    first += size;
  }
  if (advantage.scale == Scale::batch) divide(result, batch.deviation, advantage.epsilon);
  if (advantage.scale == Scale::advantages) {
    divide(result, Statistics(result, advantage.unbiased).deviation, advantage.epsilon);
  }
  std::ranges::replace_if(result, [](double value) { return std::isnan(value); }, 0.0);
  return result;
}

}  // namespace xray::intended
