#include "intended/pair_losses.hpp"

#include <algorithm>

#include "intended/library_release.hpp"
#include "intended/rows.hpp"

namespace xray::detail {
namespace {

using intended::Preference;
using intended::require;

/// F(v) and F'(v): the f-divergence turns each log-ratio into a score.
struct Score {
  double value;
  double slope;
};

Score score(const Preference& objective, double v) {
  enum class Family { power, jensen_shannon };
  const auto [family, power] = named<std::pair<Family, double>>(
      "preference", "f_divergence_type", objective.f_divergence_type,
      {{"reverse_kl", {Family::power, 0}},
       {"forward_kl", {Family::power, -1}},
       {"js_divergence", {Family::jensen_shannon, 0}},
       {"alpha_divergence", {Family::power, objective.f_alpha_divergence_coef - 1}}});
  if (family == Family::power && std::abs(power) < 1e-6) return {v, 1};
  // TRL 1.10 shifts F so that F(0) = 0, which matters once it is divided by a length.
  const bool shifted = !Release::of_trl(objective.version).before("1.10.0");
  if (family == Family::jensen_shannon) {
    return {log_sigmoid(v) + (shifted ? std::log(2) : 0), sigmoid(-v)};
  }
  return {(std::expm1(power * v) + (shifted ? 0 : 1)) / power, std::exp(power * v)};
}

/// A loss of m = F(a) / nc - F(b) / nr, whose -dL/dm is `descent`.
template <class Descent>
PerSide of_margin(const Preference& objective, const PairSums& pair, PerSide length,
                  Descent descent) {
  const Score chosen = score(objective, pair.log_ratio.chosen);
  const Score rejected = score(objective, pair.log_ratio.rejected);
  const double k = descent(chosen.value / length.chosen - rejected.value / length.rejected);
  return {k * chosen.slope / length.chosen, -k * rejected.slope / length.rejected};
}

/// A loss of x, whose -dL/dx is `descent`.
template <double (*descent)(const Preference&, double)>
PerSide of_x(const Preference& objective, const PairSums& pair) {
  return of_margin(objective, pair, {1, 1}, [&](double margin) {
    return objective.beta * descent(objective, objective.beta * margin);
  });
}

double logistic(const Preference&, double x) { return sigmoid(-x); }

double conservative(const Preference& objective, double x) {
  return sigmoid(-x) - objective.label_smoothing;
}

double robust(const Preference& objective, double x) {
  return sigmoid(-x) + objective.label_smoothing / (1 - 2 * objective.label_smoothing);
}

double hinge(const Preference&, double x) {
  require(std::abs(x - 1) >= kOnEdge,
          "preference: a pair has beta · margin = 1, the hinge's edge, where the loss has no "
          "derivative. Move the margin or beta.");
  return x < 1 ? 1 : 0;
}

double exo_pair(const Preference& objective, double x) {
  return sigmoid_slope(x) * (std::log(1 / objective.label_smoothing - 1) - x);
}

double discopop(const Preference& objective, double x) {
  const double tau = objective.discopop_tau;
  const double q = sigmoid(x / tau);
  return (1 - q) * sigmoid(-x) + q * std::exp(-x) -
         sigmoid_slope(x / tau) * (std::exp(-x) + log_sigmoid(x)) / tau;
}

/// L = -α · log(σ(x) + o · σ(-x)), with the odds o = ε / (1 - ε) and α = (1 + √o) / (1 - √o).
double udpo(const Preference& objective, double x) {
  const double odds = objective.label_smoothing / (1 - objective.label_smoothing);
  const double alpha = (1 + std::sqrt(odds)) / (1 - std::sqrt(odds));
  return alpha * (sigmoid(x - std::log(odds)) - sigmoid(x));
}

PerSide ipo(const Preference& objective, const PairSums& pair) {
  return of_margin(objective, pair, pair.length,
                   [&](double h) { return 1 / objective.beta - 2 * h; });
}

PerSide sigmoid_norm(const Preference& objective, const PairSums& pair) {
  return of_margin(objective, pair, pair.length,
                   [&](double h) { return objective.beta * sigmoid(-objective.beta * h); });
}

/// A loss of β · a and β · b, whose slopes in those are `descent`.
template <PerSide (*descent)(double, double)>
PerSide of_rewards(const Preference& objective, const PairSums& pair) {
  const double beta = objective.beta;
  const PerSide slopes = descent(beta * pair.log_ratio.chosen, beta * pair.log_ratio.rejected);
  return {beta * slopes.chosen, beta * slopes.rejected};
}

PerSide nca_pair(double a, double b) { return {1 - 1.5 * sigmoid(a), -0.5 * sigmoid(b)}; }
PerSide bco_pair(double a, double b) { return {sigmoid(-a), -sigmoid(b)}; }
PerSide apo_zero(double a, double b) { return {sigmoid_slope(a), -sigmoid_slope(b)}; }
PerSide apo_down(double a, double b) {
  return {sigmoid_slope(a - b) - sigmoid_slope(a), -sigmoid_slope(a - b)};
}

PerSide sppo_hard(const Preference& objective, const PairSums& pair) {
  return {1 / objective.beta - 2 * pair.log_ratio.chosen,
          -1 / objective.beta - 2 * pair.log_ratio.rejected};
}

PerSide aot(const Preference& objective, const PairSums& pair) {
  const double beta = objective.beta;
  return {beta * conservative(objective, beta * pair.sorted_margin.chosen),
          -beta * conservative(objective, beta * pair.sorted_margin.rejected)};
}

PerSide cpo(const Preference& objective, const PairSums& pair) {
  const double x = objective.beta * (pair.log_prob.chosen - pair.log_prob.rejected);
  const double k = objective.beta * conservative(objective, x);
  return {k, -k};
}

PerSide mean_log_prob(const PairSums& pair) {
  return {pair.log_prob.chosen / pair.length.chosen, pair.log_prob.rejected / pair.length.rejected};
}

PerSide simpo(const Preference& objective, const PairSums& pair) {
  const auto [chosen, rejected] = mean_log_prob(pair);
  const double x = objective.beta * (chosen - rejected) - objective.simpo_gamma;
  const double k = objective.beta * conservative(objective, x);
  return {k / pair.length.chosen, -k / pair.length.rejected};
}

PerSide orpo(const Preference& objective, const PairSums& pair) {
  const auto [chosen, rejected] = mean_log_prob(pair);
  require(chosen < 0 && rejected < 0,
          "preference: orpo needs the odds of each completion, so its mean log-probability must "
          "be below 0. Give every completion a token.");
  const PerSide rest{-std::expm1(chosen), -std::expm1(rejected)};
  const double k =
      objective.beta * sigmoid(rejected - chosen + std::log(rest.chosen / rest.rejected));
  return {k / (pair.length.chosen * rest.chosen), -k / (pair.length.rejected * rest.rejected)};
}

PerSide no_pair_term(const Preference&, const PairSums&) { return {}; }

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace

PairLoss pair_loss(std::string_view loss_type) {
  return named<PairLoss>("preference", "loss_type", loss_type,
                         {{"sigmoid", of_x<logistic>},
                          {"conservative", of_x<conservative>},
                          {"robust", of_x<robust>},
                          {"hinge", of_x<hinge>},
                          {"ipo", ipo},
                          {"sigmoid_norm", sigmoid_norm},
                          {"exo_pair", of_x<exo_pair>},
                          {"nca_pair", of_rewards<nca_pair>},
                          {"bco_pair", of_rewards<bco_pair>},
                          {"sppo_hard", sppo_hard},
                          {"apo_zero", of_rewards<apo_zero>},
                          {"apo_down", of_rewards<apo_down>},
                          {"discopop", of_x<discopop>},
                          {"udpo", of_x<udpo>},
                          {"aot", aot},
                          {"aot_unpaired", aot},
                          {"sft", no_pair_term},
                          {"simpo", simpo},
                          {"cpo", cpo},
                          {"orpo", orpo}});
}

bool has_loss(const Preference& objective, std::string_view loss_type) {
  return std::ranges::find(objective.loss_type, loss_type) != objective.loss_type.end();
}

bool needs_reference(const Preference& objective) {
  return !std::ranges::all_of(objective.loss_type, [](const std::string& type) {
    return is_among(type, {"sft", "simpo", "cpo", "orpo"});
  });
}

void require_objective(const Preference& objective) {
  const auto& types = objective.loss_type;
  require(!types.empty(), "preference: loss_type is empty. Name at least one loss.");
  require(objective.loss_weights.empty() || objective.loss_weights.size() == types.size(),
          "preference: there are ", types.size(), " loss types but ", objective.loss_weights.size(),
          " loss weights. Give one for each.");
  for (const double weight : objective.loss_weights) {
    require_finite("preference", "a loss weight", weight);
  }
  Release::of_trl(objective.version);
  require_off("preference", "use_weighting", objective.use_weighting,
              "WPO's weighting of the pairs");
  require_finite("preference", "beta", objective.beta);
  if (has_loss(objective, "discopop")) {
    require_positive("preference", "discopop_tau", objective.discopop_tau);
  }
  require_finite("preference", "ld_alpha", objective.ld_alpha);
  require_finite("preference", "simpo_gamma", objective.simpo_gamma);
  require_finite("preference", "f_alpha_divergence_coef", objective.f_alpha_divergence_coef);
  score(objective, 0);

  const double smoothing = objective.label_smoothing;
  for (const std::string& type : types) {
    pair_loss(type);
    const double limit = type == "udpo" ? 0.5 : 1;
    require(smoothing >= 0 && smoothing < limit, "preference: label_smoothing for ", type,
            " must be at least 0 and below ", limit, ", but is ", smoothing, ".");
    require(type != "robust" || smoothing != 0.5,
            "preference: robust divides by 1 - 2 · label_smoothing. Set it below 0.5.");
    require(objective.beta != 0 || !is_among(type, {"ipo", "sppo_hard"}), "preference: ", type,
            " divides by beta, which is 0.");
    require(type != "exo_pair" || smoothing > 0,
            "preference: exo_pair takes the logarithm of label_smoothing. Set it above 0.");
    require(objective.f_divergence_type == "reverse_kl" ||
                is_among(type, {"sigmoid", "conservative", "robust", "hinge", "ipo", "sigmoid_norm",
                                "exo_pair", "discopop", "udpo", "sft"}),
            "preference: ", type, " is not a loss of the margin, so it has no form under ",
            objective.f_divergence_type, ". Use reverse_kl.");
  }
}

}  // namespace xray::detail
