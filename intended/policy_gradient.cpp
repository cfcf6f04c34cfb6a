#include "token_xray/policy_gradient.hpp"

#include <algorithm>

#include "intended/policy_gradient_parts.hpp"
#include "intended/rows.hpp"

namespace xray::detail {

using intended::require;

namespace {

using intended::KlTerm;
using intended::Normaliser;
using intended::PolicyGradient;
using intended::Rollouts;
using intended::Surrogate;

constexpr std::string_view kOperation = "policy_gradient";

const Weights& old_log_probs(const Rollouts& rollouts) {
  return rollouts.old_log_probs.empty() ? rollouts.log_probs : rollouts.old_log_probs;
}

size_t generation_size(const Rollouts& rollouts) {
  return rollouts.generation_size > 0 ? rollouts.generation_size : rollouts.log_probs.size();
}

/// n_i: the tokens of row i that are trained.
int counted(const PolicyGradient& objective, const Rollouts& rollouts, size_t i) {
  const bool masked =
      objective.mask_truncated && !rollouts.truncated.empty() && rollouts.truncated[i];
  return masked ? 0 : rollouts.log_probs[i].size();
}

void require_rollouts(const PolicyGradient& objective, const Rollouts& rollouts) {
  const size_t rows = rollouts.log_probs.size();
  require(rows > 0, kOperation, ": there is no completion at all.");
  require(rollouts.rewards.size() == rows, kOperation, ": there are ", rows, " completions but ",
          rollouts.rewards.size(), " rewards. Give one for each.");
  require(rollouts.truncated.empty() || rollouts.truncated.size() == rows, kOperation,
          ": there are ", rows, " completions but ", rollouts.truncated.size(),
          " truncation flags. Give one for each.");
  require(rollouts.generation_size >= 0 && rows % generation_size(rollouts) == 0, kOperation, ": ",
          rows, " completions do not make whole generation batches of ", rollouts.generation_size,
          ".");
  require_like(kOperation, "log_probs", rollouts.log_probs, rollouts.log_probs);
  require_like(kOperation, "old_log_probs", old_log_probs(rollouts), rollouts.log_probs);
  if (objective.kl.beta != 0) {
    require_like(kOperation, "reference_log_probs", rollouts.reference_log_probs,
                 rollouts.log_probs);
  }
}

/// g: the derivative of the surrogate by log ρ, over A.
double slope(const Surrogate& surrogate, double advantage, double log_ratio) {
  const double ratio = std::exp(log_ratio);
  const auto by_sign = [&](Surrogate::BySign value) {
    return advantage > 0 ? value.positive : value.negative;
  };
  switch (surrogate.kind) {
    case Surrogate::Kind::clipped: {
      for (const double edge : {surrogate.low, surrogate.high, surrogate.delta}) {
        require(!(std::abs(ratio / edge - 1) < kOnEdge), kOperation, ": a ratio of ", ratio,
                " lies on a clip edge, where the loss has no derivative and autograd may give all, "
                "half or none of the weight. Move the ratio or the edge.");
      }
      const bool clipped =
          advantage > 0 ? ratio > surrogate.high : ratio < surrogate.low || ratio > surrogate.delta;
      return clipped ? 0 : ratio;
    }
    case Surrogate::Kind::clamped:
      return std::clamp(ratio, surrogate.low, surrogate.high);
    case Surrogate::Kind::soft_gate:
      return 4 * ratio * sigmoid_slope(by_sign(surrogate.tau) * (ratio - 1));
    case Surrogate::Kind::gamma: {
      const double limited = std::clamp(log_ratio, std::log(1e-8), 20.0);
      return std::exp(by_sign(surrogate.k) * limited -
                      by_sign(surrogate.lambda) * std::expm1(limited));
    }
    case Surrogate::Kind::constant:
      break;
  }
  return 1;
}

/// κ of each token of a row, from its d and log ρ.
std::vector<double> kl_slopes(const KlTerm& kl, const std::vector<double>& gaps,
                              const std::vector<double>& log_ratios) {
  const auto k3 = [](double d) { return std::expm1(d) - d; };
  const double row_ratio = std::exp(sum(log_ratios) / gaps.size());
  double mean_k3 = 0;
  for (const double d : gaps) mean_k3 += k3(d) / gaps.size();

  const auto kl_slope = [&](double d, double log_ratio) -> double {
    switch (kl.estimator) {
      case KlTerm::Estimator::k1:
        return -1;
      case KlTerm::Estimator::k2:
        return d;
      case KlTerm::Estimator::k3:
        return k3(d) > kl.limit ? 0 : std::expm1(d);
      case KlTerm::Estimator::abs:
        return (d > 0) - (d < 0);
      case KlTerm::Estimator::k3_times_ratio:
        return std::exp(log_ratio) * d;
      case KlTerm::Estimator::k3_times_row_ratio:
        return row_ratio * (std::expm1(d) - mean_k3);
      case KlTerm::Estimator::in_reward:
        break;
    }
    return 0;
  };
  std::vector<double> kappas(gaps.size());
  std::ranges::transform(gaps, log_ratios, kappas.begin(), kl_slope);
  return kappas;
}

/// The rows that are normalised together.
std::vector<std::vector<int>> parts_of(Normaliser::Scope scope, const Split& split) {
  if (scope == Normaliser::Scope::microbatch) return joined(split);
  if (scope == Normaliser::Scope::rank) return rows_by_rank(split);
  return {joined(joined(split))};
}

/// 1 / D_i, added up over every time that the split trains row i.
std::vector<double> shares(const Normaliser& normaliser, const std::vector<int>& lengths,
                           const Rollouts& rollouts, const Split& split) {
  using Count = Normaliser::Count;
  using Scope = Normaliser::Scope;
  const size_t generation = generation_size(rollouts);
  std::vector<double> generated(lengths.size() / generation);
  for (size_t i = 0; i < lengths.size(); ++i) {
    generated[i / generation] +=
        normaliser.counts_truncated ? rollouts.log_probs[i].size() : lengths[i];
  }

  const auto parts = parts_of(normaliser.scope, split);
  std::vector<double> share(lengths.size());
  for (const auto& part : parts) {
    double held = 0;
    for (const int i : part) held += lengths[i];
    for (const int i : part) {
      if (lengths[i] == 0) continue;
      const bool own = normaliser.scope < Scope::generation;
      const double rows = own ? part.size() : generation;
      double count = 1;
      if (normaliser.count == Count::tokens) count = own ? held : generated[i / generation];
      if (normaliser.count == Count::rows) count = rows;
      if (normaliser.count == Count::rows_times_length) {
        count = rows * (lengths[i] + normaliser.epsilon);
      }
      const double cuts =
          normaliser.scope == Scope::generation_share ? part.size() / rows : parts.size();
      share[i] += 1 / (normaliser.factor * cuts * count);
    }
  }
  return share;
}

}  // namespace

void require_objective(const PolicyGradient& objective) {
  const Surrogate& surrogate = objective.surrogate;
  const std::string& name = objective.name;
  if (surrogate.kind == Surrogate::Kind::clipped) {
    require(surrogate.low <= 1 && surrogate.high > 0 && surrogate.delta > 0, name,
            ": the lower clip edge must be at most 1, and the upper edge and delta positive, but "
            "they are ",
            surrogate.low, ", ", surrogate.high, " and ", surrogate.delta, ".");
  }
  if (surrogate.kind == Surrogate::Kind::clamped) {
    require(surrogate.low <= surrogate.high && surrogate.high > 0, name,
            ": no ratio lies between the limits ", surrogate.low, " and ", surrogate.high, ".");
  }
  for (const auto& [positive, negative] : {surrogate.tau, surrogate.k, surrogate.lambda}) {
    for (const double value : {positive, negative}) {
      require(value >= 0 && std::isfinite(value), name,
              ": tau, k and lambda must be finite and at least 0, but one is ", value, ".");
    }
  }
  require_finite(name, "beta", objective.kl.beta);
  require_finite(name, "the rewards' factor", objective.rewards.factor);
  require(objective.rewards.low <= objective.rewards.high, name, ": no reward lies between ",
          objective.rewards.low, " and ", objective.rewards.high, ".");
  for (const auto& normaliser :
       {objective.normaliser, objective.kl.normaliser.value_or(objective.normaliser)}) {
    require_positive(name, "the normaliser's factor", normaliser.factor);
    require_positive(name, "1 + the normaliser's epsilon", 1 + normaliser.epsilon);
  }
}

std::vector<double> row_advantages(const PolicyGradient& objective, const Rollouts& rollouts) {
  std::vector<double> rewards = rollouts.rewards;
  const auto& [factor, low, high, missing] = objective.rewards;
  for (double& reward : rewards) {
    reward = std::clamp(std::isnan(reward) ? missing : factor * reward, low, high);
  }
  if (objective.kl.beta != 0 && objective.kl.estimator == KlTerm::Estimator::in_reward) {
    const Weights drift = difference(old_log_probs(rollouts), rollouts.reference_log_probs);
    for (size_t i = 0; i < rewards.size(); ++i) {
      if (counted(objective, rollouts, i) > 0) rewards[i] -= objective.kl.beta * sum(drift[i]);
    }
  }
  std::vector<double> result;
  std::vector<int> groups;
  size_t end = 0;
  for (const int size : group_sizes_of(kOperation, rollouts.group_sizes, rewards.size())) {
    groups.push_back(size);
    end += size;
    require(end - result.size() <= generation_size(rollouts), kOperation,
            ": a group reaches across two generation batches of ", generation_size(rollouts),
            " completions. Make each hold whole groups.");
    if (end % generation_size(rollouts) != 0) continue;
    const auto batch = intended::advantages(
        objective.advantage, {rewards.begin() + result.size(), rewards.begin() + end}, groups);
    result.insert(result.end(), batch.begin(), batch.end());
    groups.clear();
  }
  return result;
}

std::vector<double> at_level(Surrogate::Level level, std::vector<double> log_ratios) {
  if (level == Surrogate::Level::token) return log_ratios;
  const double count = level == Surrogate::Level::sequence_mean ? log_ratios.size() : 1;
  std::ranges::fill(log_ratios, sum(log_ratios) / count);
  return log_ratios;
}

std::vector<double> clip_edges(const Surrogate& surrogate) {
  std::vector<double> edges;
  if (surrogate.kind == Surrogate::Kind::clamped) edges = {surrogate.low, surrogate.high};
  if (surrogate.kind == Surrogate::Kind::clipped) {
    edges = {surrogate.low, surrogate.high, surrogate.delta};
  }
  std::erase_if(edges, [](double edge) { return edge <= 0 || std::isinf(edge); });
  return edges;
}

}  // namespace xray::detail

namespace xray::intended {

Weights policy_gradient(const PolicyGradient& objective, const Rollouts& rollouts,
                        const Split& split) {
  using namespace detail;
  require_objective(objective);
  require_rollouts(objective, rollouts);
  const size_t rows = rollouts.log_probs.size();
  const Split trained = split_or_whole(kOperation, split, rows);
  std::vector<int> lengths(rows);
  for (size_t i = 0; i < rows; ++i) lengths[i] = counted(objective, rollouts, i);

  const KlTerm& kl = objective.kl;
  const auto share = shares(objective.normaliser, lengths, rollouts, trained);
  const auto kl_share = kl.normaliser ? shares(*kl.normaliser, lengths, rollouts, trained) : share;
  const auto advantage = row_advantages(objective, rollouts);
  const Weights log_ratios = difference(rollouts.log_probs, old_log_probs(rollouts));
  const Weights gaps =
      kl.beta != 0 ? difference(rollouts.reference_log_probs, rollouts.log_probs) : Weights{};

  Weights weights(rows);
  for (size_t i = 0; i < rows; ++i) {
    weights[i].resize(log_ratios[i].size());
    if (share[i] == 0) continue;
    const auto effective = at_level(objective.surrogate.level, log_ratios[i]);
    const auto kappas = kl.beta != 0 ? kl_slopes(kl, gaps[i], log_ratios[i]) : weights[i];
    for (size_t t = 0; t < effective.size(); ++t) {
      weights[i][t] =
          advantage[i] * slope(objective.surrogate, advantage[i], effective[t]) * share[i] +
          kl.beta * kappas[t] * kl_share[i];
    }
  }
  return weights;
}

}  // namespace xray::intended
