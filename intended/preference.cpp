#include "token_xray/preference.hpp"

#include <algorithm>

#include "intended/pair_losses.hpp"
#include "intended/rows.hpp"

namespace xray::intended {
namespace {

using namespace detail;

/// What token t of a row is multiplied by, in the sums and so in its own weight.
double length_discount(const Preference& objective, const Pairs& pairs, size_t row, size_t t) {
  return t < pairs.log_probs[row ^ 1].size() ? 1 : objective.ld_alpha;
}

PairSums sums_of(const Preference& objective, const Pairs& pairs, size_t pair, bool referenced) {
  const auto sums = [&](const Weights& values) {
    double side[2] = {};
    for (const size_t row : {2 * pair, 2 * pair + 1}) {
      for (size_t t = 0; t < values[row].size(); ++t) {
        side[row % 2] += length_discount(objective, pairs, row, t) * values[row][t];
      }
    }
    return PerSide{side[0], side[1]};
  };
  const auto length = [&](size_t row) { return std::max<double>(pairs.log_probs[row].size(), 1); };
  const PerSide own = sums(pairs.log_probs);
  const PerSide reference = referenced ? sums(pairs.reference_log_probs) : PerSide{};
  return {.log_ratio = {own.chosen - reference.chosen, own.rejected - reference.rejected},
          .log_prob = own,
          .length = {length(2 * pair), length(2 * pair + 1)}};
}

/// For each of `values`, the one of `others` that has the same rank.
std::vector<double> matched(const std::vector<double>& values, std::vector<double> others) {
  std::vector<size_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t j) { return values[j]; });
  std::ranges::sort(others);
  std::vector<double> partners(values.size());
  for (size_t rank = 0; rank < order.size(); ++rank) {
    require(rank == 0 || values[order[rank]] - values[order[rank - 1]] >= kOnEdge,
            "preference: two pairs of a micro-batch tie at ", values[order[rank]],
            ", so aot's sorting has no derivative. Make them differ.");
    partners[order[rank]] = others[rank];
  }
  return partners;
}

void sort_margins(std::vector<PairSums>& views, bool paired) {
  std::vector<double> first, second;
  for (const PairSums& view : views) {
    const double own = view.log_prob.chosen - view.log_prob.rejected;
    const double reference = own - (view.log_ratio.chosen - view.log_ratio.rejected);
    first.push_back(paired ? own : view.log_ratio.chosen);
    second.push_back(paired ? reference : view.log_ratio.rejected);
  }
  const auto of_first = matched(first, second);
  const auto of_second = paired ? of_first : matched(second, first);
  for (size_t j = 0; j < views.size(); ++j) {
    const double margin = first[j] - of_first[j];
    views[j].sorted_margin = {margin, paired ? margin : of_second[j] - second[j]};
  }
}

/// Adds `share` times one loss's mean over a micro-batch. Completions end their rows of `weights`.
void add_pair_term(const Preference& objective, const Pairs& pairs, const std::string& type,
                   const std::vector<int>& microbatch, double share, Weights& weights) {
  const bool referenced = needs_reference(objective);
  std::vector<PairSums> views;
  views.reserve(microbatch.size());
  for (const int pair : microbatch) views.push_back(sums_of(objective, pairs, pair, referenced));
  if (type.starts_with("aot")) sort_margins(views, type == "aot");
  const PairLoss loss = pair_loss(type);
  for (size_t j = 0; j < views.size(); ++j) {
    const PerSide slopes = loss(objective, views[j]);
    for (const size_t row : {2 * microbatch[j], 2 * microbatch[j] + 1}) {
      const double weight = (row % 2 == 0 ? slopes.chosen : slopes.rejected) * share / views.size();
      const size_t length = pairs.log_probs[row].size();
      for (size_t t = 0; t < length; ++t) {
        weights[row][weights[row].size() - length + t] +=
            weight * length_discount(objective, pairs, row, t);
      }
    }
  }
}

/// Adds `share` times the token mean over a micro-batch's chosen rows.
void add_token_mean(const Pairs& pairs, bool with_prompt, const std::vector<int>& microbatch,
                    double share, Weights& weights) {
  const auto targets = [&](int pair) {
    return (with_prompt ? weights : pairs.log_probs)[2 * pair].size();
  };
  double held = 0;
  for (const int pair : microbatch) held += targets(pair);
  for (const int pair : microbatch) {
    auto& row = weights[2 * pair];
    for (size_t t = row.size() - targets(pair); t < row.size(); ++t) row[t] += share / held;
  }
}

}  // namespace

Weights preference(const Preference& objective, const Pairs& pairs, const Split& split) {
  require_objective(objective);
  const size_t rows = pairs.log_probs.size();
  require(rows % 2 == 0, "preference: there are ", rows,
          " completions, which do not make pairs. Give each chosen row and then its rejected one.");
  require_like("preference", "log_probs", pairs.log_probs, pairs.log_probs);
  if (needs_reference(objective)) {
    require_like("preference", "reference_log_probs", pairs.reference_log_probs, pairs.log_probs);
  }
  const bool trains_prompt = has_loss(objective, "orpo");
  require(
      !trains_prompt || (pairs.prompt_targets.size() == rows / 2 &&
                         std::ranges::all_of(pairs.prompt_targets, [](int n) { return n >= 0; })),
      "preference: orpo also trains the prompts. Give a count of at least 0 in prompt_targets "
      "for each of the ",
      rows / 2, " pairs.");

  Weights weights(rows);
  for (size_t row = 0; row < rows; ++row) {
    const int prompt = trains_prompt && row % 2 == 0 ? pairs.prompt_targets[row / 2] : 0;
    weights[row].resize(prompt + pairs.log_probs[row].size());
  }
  const auto parts = joined(split_or_whole("preference", split, rows / 2));
  for (size_t term = 0; term < objective.loss_type.size(); ++term) {
    const std::string& type = objective.loss_type[term];
    const double share =
        (objective.loss_weights.empty() ? 1 : objective.loss_weights[term]) / parts.size();
    for (const auto& microbatch : parts) {
      add_pair_term(objective, pairs, type, microbatch, share, weights);
      if (type == "sft" || type == "orpo")
        add_token_mean(pairs, type == "orpo", microbatch, share, weights);
    }
  }
  return weights;
}

Weights kto(const Kto& objective, const Weights& log_probs, const Weights& reference_log_probs,
            const std::vector<bool>& desirable, const Split& split) {
  require_positive("kto", "beta", objective.beta);
  require_finite("kto", "desirable_weight", objective.desirable_weight);
  require_finite("kto", "undesirable_weight", objective.undesirable_weight);
  require_finite("kto", "the baseline", objective.baseline);
  require_like("kto", "log_probs", log_probs, log_probs);
  require_like("kto", "reference_log_probs", reference_log_probs, log_probs);
  require(desirable.size() == log_probs.size(), "kto: there are ", log_probs.size(),
          " completions but ", desirable.size(), " labels. Give one for each.");

  std::vector<double> share(log_probs.size());
  const auto parts = joined(split_or_whole("kto", split, log_probs.size()));
  for (const auto& microbatch : parts) {
    for (const int i : microbatch) share[i] += 1.0 / (parts.size() * microbatch.size());
  }
  Weights weights = difference(log_probs, reference_log_probs);
  for (size_t i = 0; i < weights.size(); ++i) {
    const double side = desirable[i] ? objective.desirable_weight : -objective.undesirable_weight;
    const double slope = sigmoid_slope(objective.beta * (sum(weights[i]) - objective.baseline));
    std::ranges::fill(weights[i], side * objective.beta * slope * share[i]);
  }
  return weights;
}

}  // namespace xray::intended
