#include <algorithm>
#include <cmath>
#include <utility>

#include "xray/samples/rollout_variants.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

using namespace intended;
constexpr bool kMinor = false;

/// Adds the change that sets one field, unless the field already has that value.
template <class Part>
struct FieldChanger {
  const PolicyGradient& objective;
  Part PolicyGradient::* part;
  std::vector<Change>& changes;

  template <class Value>
  void operator()(Value Part::* field, std::type_identity_t<Value> value, const Cause& cause,
                  bool major = true) const {
    if (objective.*part.*field == value) return;
    changes.push_back(
        {cause, [=, in = part](PolicyGradient& other) { other.*in.*field = value; }, major});
  }
};

void change_advantage(const PolicyGradient& objective, std::vector<Change>& changes) {
  using Baseline = Advantage::Baseline;
  using Scale = Advantage::Scale;
  const FieldChanger<Advantage> set{objective, &PolicyGradient::advantage, changes};
  const bool unscaled = objective.advantage.scale == Scale::none;
  const auto scale = [&](const std::string& what) {
    return Cause{"advantage-scale", "advantages are " + what + ".",
                 unscaled
                     ? "subtract the baseline, and divide by nothing."
                     : "divide by the deviation that the objective names, or change its scale."};
  };
  set(&Advantage::scale, Scale::group,
      scale(text("scaled by the group's deviation", unscaled ? ", which Dr. GRPO drops" : "")));
  set(&Advantage::scale, Scale::none, scale("not scaled by any deviation, as in Dr. GRPO"));
  set(&Advantage::scale, Scale::batch,
      scale("scaled by the deviation of all rewards in the batch"));
  set(&Advantage::scale, Scale::advantages,
      scale("scaled by the deviation of all advantages in the batch"), kMinor);

  const auto baseline = [](const std::string& what) {
    return Cause{
        "advantage-baseline", what + ".",
        "compare each reward with its own prompt's group, in the way that the objective names."};
  };
  set(&Advantage::baseline, Baseline::group_mean,
      baseline("the baseline is the group's mean, the row's own reward included"));
  set(&Advantage::baseline, Baseline::leave_one_out,
      baseline("the baseline leaves the row's own reward out, as in RLOO"), kMinor);
  set(&Advantage::baseline, Baseline::batch_mean,
      baseline("the baseline is the mean of the whole batch, not of the group"));
  set(&Advantage::baseline, Baseline::none, baseline("no baseline is subtracted from the rewards"));
  if (unscaled) return;

  const bool unbiased = objective.advantage.unbiased;
  set(&Advantage::unbiased, !unbiased,
      {"advantage-deviation",
       text("the rewards' variance is divided by ", unbiased ? "n, not n - 1." : "n - 1, not n."),
       "torch.std divides by n - 1 and numpy.std by n: use the other, or set advantage.unbiased."},
      kMinor);
  for (const double epsilon : {1e-4, 1e-6, 1e-8, 0.0, 1e-5}) {
    set(&Advantage::epsilon, epsilon,
        {"advantage-epsilon",
         text("about ", epsilon, " is added to the rewards' deviation, not ",
              objective.advantage.epsilon, "."),
         "if that is meant, set advantage.epsilon. TRL adds 0.0001 and verl 1e-06."},
        kMinor);
  }
}

void change_rewards(const PolicyGradient& objective, std::vector<Change>& changes) {
  if (std::isfinite(objective.rewards.low) || std::isfinite(objective.rewards.high)) {
    changes.push_back({{"reward-clip", "rewards are not clipped.",
                        "clip them before the KL term and the baseline are taken off."},
                       [](PolicyGradient& other) {
                         other.rewards.low = -INFINITY;
                         other.rewards.high = INFINITY;
                       }});
  }
}

void change_clipping(const PolicyGradient& objective, std::vector<Change>& changes) {
  const FieldChanger<Surrogate> set{objective, &PolicyGradient::surrogate, changes};
  const Surrogate& meant = objective.surrogate;
  changes.push_back({{"clip-missing", "ratios are not clipped.",
                      meant.kind == Surrogate::Kind::clamped
                          ? "limit each ratio to the objective's range."
                          : "take the smaller of the ratio's and the clipped ratio's objective."},
                     [](PolicyGradient& other) {
                       other.surrogate = {
                           .level = other.surrogate.level, .low = 0, .high = INFINITY};
                     }});
  const auto edge = [](const char* side, double found, double wanted) {
    return Cause{"clip-range",
                 text("the ", side, " clip edge is near ", rounded(found, 5), ", not at ",
                      rounded(wanted, 5), "."),
                 "give each side of the range its own epsilon, as in the objective."};
  };
  if (std::abs(meant.low + meant.high - 2) > 1e-12) {
    set(&Surrogate::high, 2 - meant.low, edge("upper", 2 - meant.low, meant.high));
    set(&Surrogate::low, 2 - meant.high, edge("lower", 2 - meant.high, meant.low));
  }
  for (const double epsilon : {0.2, 0.28, 0.1, 0.3}) {
    set(&Surrogate::high, 1 + epsilon, edge("upper", 1 + epsilon, meant.high), kMinor);
    changes.push_back({{"clip-range", text("the clip range is near 1 ± ", epsilon, "."),
                        "clip at the objective's epsilon."},
                       [=](PolicyGradient& other) {
                         other.surrogate.low = 1 - epsilon;
                         other.surrogate.high = 1 + epsilon;
                       },
                       kMinor});
  }
  if (meant.kind != Surrogate::Kind::clipped) return;
  const std::string fix = "correct the loss, or set the objective's delta (clip_ratio_c in verl).";
  set(&Surrogate::delta, INFINITY,
      {"dual-clip", "large ratios with a negative advantage are not cut off at delta.", fix},
      kMinor);
  if (meant.delta < 2 && meant.high < meant.delta) {
    changes.push_back({{"dual-clip", "no ratio is cut off at delta.", fix},
                       [](PolicyGradient& other) {
                         other.surrogate.high = std::exchange(other.surrogate.delta, INFINITY);
                       },
                       kMinor});
  }
  set(&Surrogate::delta, 3,
      {"dual-clip", "ratios above 3 with a negative advantage get no weight, as in verl.", fix},
      kMinor);
}

void change_surrogate(const PolicyGradient& objective, std::vector<Change>& changes) {
  using Kind = Surrogate::Kind;
  using Level = Surrogate::Level;
  const FieldChanger<Surrogate> set{objective, &PolicyGradient::surrogate, changes};
  set(&Surrogate::kind, Kind::constant,
      {"ratio-ignored", "every ratio counts as 1, as if the old policy were the policy.",
       "take the old log-probabilities from the old policy, or, for a step that is only ever on "
       "policy, measure without off_policy."});
  const auto level = [](const std::string& what) {
    return Cause{"ratio-level", what + ".",
                 "form the ratio at the level that the objective names."};
  };
  set(&Surrogate::level, Level::token,
      level("each token has a ratio of its own, not its sequence's"));
  set(&Surrogate::level, Level::sequence_mean,
      level("the ratio is the sequence's geometric mean, as in GSPO"));
  set(&Surrogate::level, Level::sequence_product,
      level("the ratio is the product over the sequence"), kMinor);
  const auto kind = [&](const std::string& what) {
    return Cause{"surrogate", text("this is ", what, ", not that of ", objective.name, "."),
                 "correct the loss, or change the objective's loss type."};
  };
  if (objective.surrogate.kind == Kind::clipped || objective.surrogate.kind == Kind::clamped) {
    change_clipping(objective, changes);
  }
  set(&Surrogate::kind, Kind::clipped, kind("PPO's clipping"), kMinor);
  set(&Surrogate::kind, Kind::clamped, kind("CISPO's clamped ratio"), kMinor);
  set(&Surrogate::kind, Kind::soft_gate, kind("SAPO's soft gate"), kMinor);
}

void change_kl(const PolicyGradient& objective, std::vector<Change>& changes) {
  using Estimator = KlTerm::Estimator;
  const FieldChanger<KlTerm> set{objective, &PolicyGradient::kl, changes};
  set(&KlTerm::beta, 0,
      {"kl-missing", "the KL term gives no gradient.",
       "add it to the loss, from log-probabilities that are not detached and a "
       "reference that is not the policy."});
  set(&KlTerm::beta, -objective.kl.beta,
      {"kl-sign", "the KL term has the wrong sign, and pushes the policy away from the reference.",
       "add beta times the KL estimate to the loss."});
  const auto estimator = [](const std::string& what) {
    return Cause{"kl-estimator", "the KL term is " + what + ".",
                 "correct the loss, or change the objective (use_bias_correction_kl in TRL, "
                 "kl_loss_type in verl)."};
  };
  set(&KlTerm::estimator, Estimator::k3, estimator("plain k3, e^d - d - 1"), kMinor);
  set(&KlTerm::estimator, Estimator::k2, estimator("k2, half the squared log-ratio"), kMinor);
  set(&KlTerm::estimator, Estimator::k3_times_ratio, estimator("k3 times the token's ratio"),
      kMinor);
  set(&KlTerm::estimator, Estimator::k3_times_row_ratio, estimator("k3 times the sequence's ratio"),
      kMinor);
  set(&KlTerm::estimator, Estimator::k1, estimator("k1, the plain log-ratio"), kMinor);
  set(&KlTerm::estimator, Estimator::abs, estimator("the absolute log-ratio"), kMinor);
  set(&KlTerm::estimator, Estimator::in_reward, estimator("taken off the reward"), kMinor);
}

}  // namespace

std::vector<Change> changes_of(const PolicyGradient& objective, const Rollouts& rollouts) {
  std::vector<Change> changes;
  change_advantage(objective, changes);
  change_rewards(objective, changes);
  if (rollouts.old_log_probs != rollouts.log_probs) change_surrogate(objective, changes);
  if (objective.kl.beta != 0) change_kl(objective, changes);
  if (std::ranges::count(rollouts.truncated, true) > 0) {
    changes.push_back(
        {{"truncation-mask",
          text("truncated completions are ", objective.mask_truncated ? "trained" : "masked", "."),
          "make the mask agree with the objective's mask_truncated_completions."},
         [](PolicyGradient& other) { other.mask_truncated = !other.mask_truncated; }});
  }
  return changes;
}

}  // namespace xray::detail
