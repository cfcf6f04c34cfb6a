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

double judge_carriers(const Gauge& gauge, int a, const std::vector<double>& raw) {
  // The planted logits are below 16 in size, and a token's logit gradient sums to 2 in size.
  const Row& row = gauge.rows[a];
  const double size = 32 * std::max(row.mass, gauge.unit) / gauge.loss.temperature;
  const double slack = 2 * gauge.drift(row.tokens) * size + 32 * row.tokens * gauge.underflow;
  const auto expected = carrier_gradient(gauge.planted, a, raw);
  const auto measured =
      gauge.gradients.embedding.subspan(a * gauge.width, gauge.width).subspan(raw.size());
  double worst = 0;
  for (size_t j = 0; j < measured.size(); ++j) {
    const double gap = measured[j] * gauge.planted.shrink - (j < expected.size() ? expected[j] : 0);
    raise(worst, (std::abs(gap) - slack) / size);
  }
  return worst;
}

double judge_head(const Gauge& gauge, const std::vector<PooledCell>& pooled) {
  const Planted& planted = gauge.planted;
  double worst = 0;
  for (size_t b = 0; b < planted.vocab; ++b) {
    for (int j = 0; j < planted.hidden; ++j) {
      const double measured = gauge.gradients.head[b * planted.hidden + j] * planted.shrink;
      const int c = j - planted.vocab;
      if (c < 0 || c >= kCarriers) {
        if (measured != 0) raise(worst, std::abs(measured) / gauge.unit);
        continue;
      }
      const auto& [value, slack, sum] = pooled[c * planted.vocab + b];
      const double allowed =
          slack + gauge.slack(sum) + sum.tokens * gauge.underflow * (planted.shrink - 1);
      raise(worst,
            (std::abs(measured - value) - allowed) / std::max(sum.soft + sum.own, gauge.unit));
    }
  }
  return worst;
}

}  // namespace

Purity purity(const Gauge& gauge) {
  const int vocab = gauge.batch.vocab;
  const double kept = 1 - gauge.loss.label_smoothing;
  Purity found;
  std::vector<PooledCell> pooled(kCarriers * vocab);
  std::vector<const Cell*> cell_at(vocab);
  for (int a = 0; a < vocab; ++a) {
    const Row& row = gauge.rows[a];
    const Prediction& prediction = gauge.prediction(a);
    const std::vector<double> raw = gauge.raw_row(a);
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
      const Sum sum{gauge.soft(a, b), std::abs(own), row.tokens,
                    cell != nullptr ? cell->tokens : 0};
      const double slack = gauge.slack(sum);
      if (cell == nullptr) {
        const double allowed = slack + total_noise * std::abs(prediction.pull[b]);
        raise(found.logits,
              (std::abs((raw[b] - expected) / slope) - allowed) / std::max(sum.soft, gauge.unit));
      }
      dot += raw[b] * expected;
      measured_square += raw[b] * raw[b];
      expected_square += expected * expected;

      PooledCell& pool = pooled[gauge.planted.carrier[a] * vocab + b];
      pool.value += raw[b];
      pool.slack += slack * std::abs(slope);
      pool.sum.soft += sum.soft * std::abs(slope);
      pool.sum.own += sum.own * std::abs(slope);
      pool.sum.tokens += sum.tokens;
      pool.sum.targets += sum.targets;
    }

    // A row that holds only rounding has no direction, and weights that are only rounding give
    // none.
    const double floor = std::pow(gauge.tolerance * gauge.unit / gauge.loss.temperature, 2);
    if (measured_square > floor) {
      const bool weighted = expected_square > std::min(floor, measured_square / 4);
      found.min_cos = std::min(found.min_cos,
                               weighted ? dot / std::sqrt(measured_square * expected_square) : 0);
    }
    if (gauge.width > vocab) raise(found.carriers, judge_carriers(gauge, a, raw));
  }
  if (!gauge.gradients.head.empty()) {
    found.head = judge_head(gauge, pooled);
    for (int c = 0; c < kCarriers; ++c) {
      raise(found.head_drift, gauge.drift(pooled[c * vocab].sum.tokens) - gauge.rough);
    }
  }
  return found;
}

}  // namespace xray::detail
