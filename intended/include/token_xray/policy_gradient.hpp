// Closed forms of the GRPO family: w = (A_i · g + β · κ) / D_i.
//
//   A_i  the advantage of row i       g    the surrogate's slope, a function of ρ
//   κ    -d(KL term)/dlog p           D_i  the normaliser
//   ρ    exp(log p - old log p)       d    reference log p - log p
//
// The other letters are those of intended.hpp. Bad input throws std::invalid_argument.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "token_xray/intended.hpp"
#include "token_xray/release.hpp"

namespace xray::intended {

/// r = factor · (the given reward), limited to [low, high].
struct Rewards {
  double factor = 1;
  double low = -std::numeric_limits<double>::infinity();
  double high = std::numeric_limits<double>::infinity();
  /// What stands for a missing reward. NaN leaves it missing.
  double missing = std::numeric_limits<double>::quiet_NaN();
};

/// A = (r - baseline) / (deviation + epsilon).
struct Advantage {
  enum class Baseline { group_mean, leave_one_out, batch_mean, none };
  /// Whose standard deviation divides: the group's rewards, all rewards of the generation batch, or
  /// all its advantages.
  enum class Scale { group, batch, advantages, none };

  Baseline baseline = Baseline::group_mean;
  Scale scale = Scale::group;
  double epsilon = 1e-4;
  /// Whether a variance divides by n - 1, or by n.
  bool unbiased = true;
  /// As in verl, a group of one has baseline 0 and deviation 1. Otherwise it is refused.
  bool groups_of_one = false;
};

struct Surrogate {
  enum class Kind {
    clipped,    ///< PPO: g = ρ, or 0 once ρ has left [low, high] in the direction that A favours
    clamped,    ///< CISPO: g = ρ limited to [low, high]
    soft_gate,  ///< SAPO: g = 4 · ρ · σ'(τ · (ρ - 1))
    gamma,      ///< VESPO: g = ρ^k · exp(λ · (1 - ρ))
    constant    ///< REINFORCE: g = 1
  };
  /// What stands for ρ: the token's ratio, the geometric mean of its row (GSPO), or their product.
  enum class Level { token, sequence_mean, sequence_product };
  struct BySign {
    double positive;
    double negative;
  };

  Kind kind = Kind::clipped;
  Level level = Level::token;
  double low = 0.8;
  double high = 1.2;
  /// Dual clipping: g is also 0 where A < 0 and ρ > delta.
  double delta = std::numeric_limits<double>::infinity();
  /// By the sign of A.
  BySign tau{1, 1.05};
  BySign k{2, 3};
  BySign lambda{3, 2};
};

/// D_i = factor · S · (the count below), where the scope cuts the update into S parts.
struct Normaliser {
  enum class Count {
    tokens,             ///< the tokens in scope: a token mean
    rows_times_length,  ///< the rows in scope, times n_i + epsilon: a mean of sequence means
    rows,               ///< the rows in scope: a mean of sequence sums
    one                 ///< a token sum
  };
  enum class Scope {
    update,
    rank,
    microbatch,
    generation,       ///< the row's generation batch, with S = 1
    generation_share  ///< the same, with S = the update's rows over the generation batch's
  };

  Count count = Count::tokens;
  Scope scope = Scope::update;
  double factor = 1;
  double epsilon = 0;
  /// Whether a generation batch's tokens include those of truncated rows that are masked.
  bool counts_truncated = false;
};

struct KlTerm {
  enum class Estimator {
    k1,                  ///< κ = -1
    k2,                  ///< κ = d
    k3,                  ///< κ = e^d - 1
    abs,                 ///< κ = sign(d)
    k3_times_ratio,      ///< k3 times the token's ρ: κ = ρ · d
    k3_times_row_ratio,  ///< k3 times the geometric mean of the row's ρ
    in_reward            ///< κ = 0, and the reward loses β · Σ(old log p - reference log p)
  };

  double beta = 0;
  Estimator estimator = Estimator::k3;
  /// For k3: κ = 0 where the estimate is above this.
  double limit = std::numeric_limits<double>::infinity();
  /// Default: that of the policy term.
  std::optional<Normaliser> normaliser{};
};

struct PolicyGradient {
  /// What messages call it.
  std::string name = "the policy gradient";
  Advantage advantage{};
  Surrogate surrogate{};
  Normaliser normaliser{};
  KlTerm kl{};
  /// A truncated row gets no weight and leaves the token counts. It stays in the row counts, and
  /// its reward in the advantages.
  bool mask_truncated = false;
  Rewards rewards{};
  Source source{};
  /// What other releases of the library make of the same settings, for the diagnosis.
  std::vector<PolicyGradient> other_releases{};
};

/// One row per completion, one log-probability per completion token.
struct Rollouts {
  Weights log_probs{};
  Weights old_log_probs{};        ///< empty: on policy
  Weights reference_log_probs{};  ///< needed only for a KL term
  /// NaN is a missing reward: it enters no statistic, and its advantage is 0.
  std::vector<double> rewards{};
  /// Groups are consecutive rows. One size serves all groups; none makes all rows one group.
  std::vector<int> group_sizes{};
  std::vector<bool> truncated{};  ///< empty: none is
  /// Rows in each generation batch, which are consecutive too. 0: all rows.
  int generation_size = 0;
};

/// One advantage per reward, all of one generation batch.
std::vector<double> advantages(const Advantage& advantage, const std::vector<double>& rewards,
                               const std::vector<int>& group_sizes = {});

/// The weights of one update, which trains the rows of `split`; by default, all rows at once.
/// A ratio on a clip edge has no derivative and is refused.
Weights policy_gradient(const PolicyGradient& objective, const Rollouts& rollouts,
                        const Split& split = {});

}  // namespace xray::intended
