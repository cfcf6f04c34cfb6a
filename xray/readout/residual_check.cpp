#include "xray/readout/residual_check.hpp"

#include <utility>

namespace xray::detail {
namespace {

void raise(double& worst, double value) {
  if (value > worst || std::isnan(value)) worst = value;
}

/// The rows of one carrier, summed as the head's gradient sums them.
struct PooledCell {
  double value = 0;
  double slack = 0;
  Sum sum;
};

double judge_carriers(const GradientRows& gradient_rows, int a, const std::vector<double>& raw) {
  // The planted logits are below 16 in size, and a token's logit gradient sums to 2 in size.
  const Row& row = gradient_rows.rows[a];
  const double size = 32 * std::max(row.mass, gradient_rows.unit) / gradient_rows.loss.temperature;
  const double slack =
      2 * gradient_rows.drift(row.tokens) * size + 32 * row.tokens * gradient_rows.underflow;
  const auto expected = carrier_gradient(gradient_rows.planted, a, raw);
  const auto measured =
      gradient_rows.gradients.embedding.subspan(a * gradient_rows.width, gradient_rows.width)
          .subspan(raw.size());
  double worst = 0;
  for (size_t j = 0; j < measured.size(); ++j) {
    const double gap =
        measured[j] * gradient_rows.planted.shrink - (j < expected.size() ? expected[j] : 0);
    raise(worst, (std::abs(gap) - slack) / size);
  }
  return worst;
}

double judge_head(const GradientRows& gradient_rows, const std::vector<PooledCell>& pooled) {
  const ProbeWeights& planted = gradient_rows.planted;
  double worst = 0;
  for (size_t b = 0; b < planted.vocab; ++b) {
    for (int j = 0; j < planted.hidden; ++j) {
      const double measured = gradient_rows.gradients.head[b * planted.hidden + j] * planted.shrink;
      const int c = j - planted.vocab;
      if (c < 0 || c >= kCarriers) {
        if (measured != 0) raise(worst, std::abs(measured) / gradient_rows.unit);
        continue;
      }
      const auto& [value, slack, sum] = pooled[c * planted.vocab + b];
      const double allowed = slack + gradient_rows.slack(sum) +
                             sum.tokens * gradient_rows.underflow * (planted.shrink - 1);
      raise(worst, (std::abs(measured - value) - allowed) /
                       std::max(sum.soft + sum.own, gradient_rows.unit));
    }
  }
  return worst;
}

}  // namespace

Residuals residuals_of(const GradientRows& gradient_rows) {
  const int vocab = gradient_rows.batch.vocab;
  const double kept = 1 - gradient_rows.loss.label_smoothing;
  Residuals found;
  std::vector<PooledCell> pooled(kCarriers * vocab);
  std::vector<const Cell*> cell_at(vocab);
  for (int a = 0; a < vocab; ++a) {
    const Row& row = gradient_rows.rows[a];
    const Prediction& prediction = gradient_rows.prediction(a);
    const std::vector<double> raw = gradient_rows.raw_row(a);
    double total = 0;
    double total_noise = 0;
    for (const Cell& cell : row.cells) {
      cell_at[cell.target] = &cell;
      total += cell.weight;
      total_noise += cell.noise;
    }

    double dot = 0;
    double measured_square = 0;
    double expected_square = 0;
    for (int b = 0; b < vocab; ++b) {
      const Cell* cell = std::exchange(cell_at[b], nullptr);
      const double own = cell != nullptr ? kept * cell->weight : 0;
      const double slope = prediction.slope[b];
      const double expected = slope * (total * prediction.pull[b] - own);
      const Sum sum{gradient_rows.soft(a, b), std::abs(own), row.tokens,
                    cell != nullptr ? cell->tokens : 0};
      const double slack = gradient_rows.slack(sum);
      if (cell == nullptr) {
        const double allowed = slack + total_noise * std::abs(prediction.pull[b]);
        raise(found.logits, (std::abs((raw[b] - expected) / slope) - allowed) /
                                std::max(sum.soft, gradient_rows.unit));
      }
      dot += raw[b] * expected;
      measured_square += raw[b] * raw[b];
      expected_square += expected * expected;

      PooledCell& pool = pooled[gradient_rows.planted.carrier[a] * vocab + b];
      pool.value += raw[b];
      pool.slack += slack * std::abs(slope);
      pool.sum.soft += sum.soft * std::abs(slope);
      pool.sum.own += sum.own * std::abs(slope);
      pool.sum.tokens += sum.tokens;
      pool.sum.targets += sum.targets;
    }

    // A row that holds only rounding has no direction, and weights that are only rounding give
    // none.
    const double floor =
        std::pow(gradient_rows.tolerance * gradient_rows.unit / gradient_rows.loss.temperature, 2);
    if (measured_square > floor) {
      const bool weighted = expected_square > std::min(floor, measured_square / 4);
      found.min_cos = std::min(found.min_cos,
                               weighted ? dot / std::sqrt(measured_square * expected_square) : 0);
    }
    if (gradient_rows.width > vocab) raise(found.carriers, judge_carriers(gradient_rows, a, raw));
  }
  if (!gradient_rows.gradients.head.empty()) {
    found.head = judge_head(gradient_rows, pooled);
    for (int c = 0; c < kCarriers; ++c) {
      raise(found.head_drift,
            gradient_rows.drift(pooled[c * vocab].sum.tokens) - gradient_rows.rough);
    }
  }
  return found;
}

}  // namespace xray::detail
