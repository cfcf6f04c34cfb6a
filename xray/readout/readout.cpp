#include "xray/readout/readout.hpp"

#include <numeric>

#include "xray/readout/residual_check.hpp"
#include "xray/readout/unintended_targets.hpp"
#include "xray/report/reading_causes.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"
#include "xray/support/version.hpp"

namespace xray::detail {
namespace {

void take_weights(const GradientRows& gradient_rows, const std::vector<Row>& rows,
                  Reading& reading) {
  std::map<std::pair<int, int>, std::vector<int>> pooled;
  size_t t = 0;
  for (size_t i = 0; i < reading.weights.size(); ++i) {
    for (double& weight : reading.weights[i]) {
      const auto [input, target] = gradient_rows.batch.pairs[t];
      const Cell& cell = rows[input].cells[gradient_rows.cell_of[t]];
      weight = cell.weight / cell.tokens;
      reading.rounding[i] = std::max(reading.rounding[i], cell.noise / cell.tokens);
      if (cell.tokens > 1) pooled[{input, target}].push_back(t);
      ++t;
    }
  }
  for (auto& [pair, targets] : pooled) reading.pooled.push_back(std::move(targets));
}

Cause other_term(const std::string& id, const std::string& what, double measured, double declared,
                 const std::string& option) {
  return {id,
          text("the loss has ", what, " of ", rounded(measured), ", but ",
               declared == 0 ? "none" : rounded(declared), " was declared."),
          text("if that is meant, set ", option, " = ", rounded(measured),
               " in the options; otherwise correct the loss.")};
}

/// Names the terms in which the step's loss differs from the declared one.
void name_terms(const GradientRows& gradient_rows, const Explanation& found, Reading& reading) {
  const Terms& terms = reading.terms;
  const auto differs = [&](double measured, double declared) {
    return found.fits && std::abs(measured - declared) >
                             gradient_rows.tolerance / 8 +
                                 (gradient_rows.tolerance + gradient_rows.rough) * declared;
  };
  auto& causes = reading.residual_causes;
  if (differs(terms.label_smoothing, gradient_rows.loss.label_smoothing)) {
    causes.push_back(other_term("label-smoothing", "label smoothing", terms.label_smoothing,
                                gradient_rows.loss.label_smoothing, "label_smoothing"));
  }
  if (differs(terms.z_loss, gradient_rows.loss.z_loss)) {
    causes.push_back(
        other_term("z-loss", "a z-loss", terms.z_loss, gradient_rows.loss.z_loss, "z_loss"));
  }
  if (differs(terms.entropy, 0)) {
    causes.push_back({"entropy-term",
                      text("the loss has an entropy bonus of ", rounded(terms.entropy), "."),
                      "turn it off for the measurement: it is no weighting of the targets."});
  }
  if (terms.padding > gradient_rows.tolerance && !reading.unintended_totals.contains("padding")) {
    causes.push_back({"padding-gradient",
                      text("gradient reached the logits at padding (", rounded(terms.padding),
                           " of a token's weight)."),
                      "apply the mask of the targets to every term of the loss."});
  }
}

/// Fills in the weights and what else the gradient holds, once the declared loss does not fit.
void read_impure(const GradientRows& gradient_rows, Reading& reading) {
  const Explanation found = explain(gradient_rows);
  if (const auto temperature = found.fits ? std::nullopt : apparent_temperature(gradient_rows)) {
    TokenLoss tempered = gradient_rows.loss;
    tempered.temperature = *temperature;
    const GradientRows other(gradient_rows.batch, gradient_rows.planted, tempered,
                             gradient_rows.gradients);
    if (explain(other).fits) {
      reading.residual_causes.push_back(other_term("temperature", "a temperature", *temperature,
                                                   gradient_rows.loss.temperature, "temperature"));
      read_impure(other, reading);
      return;
    }
  }
  take_weights(gradient_rows, found.rows, reading);
  reading.terms = found.terms;
  if (const int pad = gradient_rows.batch.layout.pad_id; gradient_rows.rows[pad].cells.empty()) {
    for (const double value : gradient_rows.row(pad)) {
      reading.terms.padding = std::max(reading.terms.padding, std::abs(value) / gradient_rows.unit);
    }
  }
  locate_unintended(gradient_rows.batch, found.unintended_pairs, reading);
  name_terms(gradient_rows, found, reading);
}

void judge_other_parameters(const GradientRows& gradient_rows, const Residuals& found,
                            Reading& reading) {
  if (!(found.head <= gradient_rows.tolerance)) {
    reading.residual_causes.push_back(
        {"head-gradient",
         text("the head's gradient differs by ", rounded(found.head),
              " of its size from the one that reached the hidden states."),
         "scale and accumulate both alike in a chunked or hand-written "
         "backward, and keep penalties "
         "on the parameters out of the loss."});
  }
  if (!(found.carriers <= gradient_rows.tolerance)) {
    reading.residual_causes.push_back(
        {"outside-logits", "part of the embedding's gradient does not come through the logits.",
         "turn off penalties on the parameters or the hidden states for the measurement."});
  }
  if (found.head_drift > 10 * gradient_rows.tolerance) {
    reading.blind_spots.push_back(text("an error of less than ", rounded(100 * found.head_drift, 3),
                                       "% in the head's gradient alone"));
  }
  const int most = std::ranges::max(gradient_rows.rows, {}, &Row::tokens).tokens;
  if (gradient_rows.drift(most) > 5 * gradient_rows.tolerance) {
    reading.blind_spots.push_back(text("a z-loss or entropy term of less than ",
                                       rounded(gradient_rows.drift(most), 1), ", lost in sums of ",
                                       most, " tokens"));
  }
}

double square_sum(std::span<const double> values) {
  return std::transform_reduce(values.begin(), values.end(), values.begin(), 0.0);
}

}  // namespace

Reading blank_reading(const Batch& batch) {
  Reading reading{.targets = batch.targets, .seen_lengths = batch.layout.lengths};
  for (size_t i = 0; i < batch.targets.size(); ++i) {
    reading.lengths.push_back(batch.sequences[i].size());
    reading.weights.emplace_back(batch.targets[i]);
    auto& runs = reading.runs.emplace_back();
    // A boundary target stands one past the end.
    for (int t = 1, left = batch.targets[i]; left > 0; ++t) {
      if (t < batch.layout.lengths[i] && !batch.layout.scored[batch.starts[i] + t]) continue;
      if (runs.empty() || runs.back().end != t) runs.push_back({t, t});
      ++runs.back().end;
      --left;
    }
  }
  reading.rounding.resize(batch.targets.size());
  reading.tolerance = facts(reading.precision).tolerance;
  reading.versions["token-xray"] = version();
  return reading;
}

Reading read_gradients(const Batch& batch, const ProbeWeights& planted, const TokenLoss& loss,
                       const Gradients& gradients) {
  Reading reading = blank_reading(batch);
  reading.precision = std::max(gradients.stored, gradients.coarsest);
  reading.tolerance = gradients.tolerance.value_or(facts(reading.precision).tolerance);
  if (gradients.embedding.empty()) return without_reading(reading, reading_cause::no_gradient());
  const size_t whole = static_cast<size_t>(planted.vocab) * planted.hidden;
  require((gradients.embedding.size() == whole ||
           gradients.embedding.size() == static_cast<size_t>(planted.vocab) * planted.vocab) &&
              (gradients.head.empty() || gradients.head.size() == whole),
          "the gradient does not have the probe's shape, ", planted.vocab, " by ", planted.hidden,
          ".");
  reading.gradient_norm = std::sqrt(square_sum(gradients.embedding) + square_sum(gradients.head));
  if (!std::isfinite(reading.gradient_norm))
    return without_reading(reading, reading_cause::not_finite());

  const GradientRows gradient_rows(batch, planted, loss, gradients);
  if (gradient_rows.unit == 0) return without_reading(reading, reading_cause::zero_gradient());
  if (!std::isfinite(gradient_rows.unit))
    return without_reading(reading, reading_cause::not_finite());
  const Residuals found = residuals_of(gradient_rows);
  reading.min_cos = found.min_cos;
  reading.residual = std::max({found.logits, found.carriers, found.head});
  if (!std::isfinite(found.logits + found.carriers + found.head)) {
    return without_reading(reading, reading_cause::not_finite());
  }
  if (found.logits <= gradient_rows.tolerance) {
    take_weights(gradient_rows, gradient_rows.rows, reading);
    if (loss.label_smoothing > 0 || loss.z_loss > 0) reading.terms = explain(gradient_rows).terms;
    reading.terms.unexplained = found.logits;
  } else {
    read_impure(gradient_rows, reading);
  }
  judge_other_parameters(gradient_rows, found, reading);
  return reading;
}

}  // namespace xray::detail
