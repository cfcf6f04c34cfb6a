#include "xray/tracing/token_loss.hpp"

#include <algorithm>
#include <cmath>

#include "xray/support/require.hpp"

namespace xray::detail {

void require_loss(std::string_view operation, const TokenLoss& loss) {
  require(loss.temperature > 0 && std::isfinite(loss.temperature), operation,
          ": temperature must be positive and finite, but is ", loss.temperature, ".");
  require(loss.soft_cap >= 0 && std::isfinite(loss.soft_cap), operation,
          ": soft_cap must be positive and finite, or 0 for none, but is ", loss.soft_cap, ".");
  require(loss.label_smoothing >= 0 && loss.label_smoothing < 1, operation,
          ": label_smoothing must be at least 0 and below 1, but is ", loss.label_smoothing, ".");
  require(loss.z_loss >= 0 && std::isfinite(loss.z_loss), operation,
          ": z_loss must be finite and at least 0, but is ", loss.z_loss, ".");
}

std::vector<Prediction> predictions(const ProbeWeights& planted, const TokenLoss& loss) {
  const auto& logits = loss.model_logits.empty() ? planted.logits : loss.model_logits;
  require(logits.size() == planted.logits.size() &&
              (loss.model_slope.empty() || loss.model_slope.size() == logits.size()),
          "the model's logits must have one row for each carrier and one column for each id.");
  const int vocab = planted.vocab;
  std::vector<Prediction> all(kCarriers);
  for (int c = 0; c < kCarriers; ++c) {
    Prediction& prediction = all[c];
    std::vector<double> y;
    for (int cell = c * vocab; cell < (c + 1) * vocab; ++cell) {
      const double capped = loss.soft_cap > 0 ? std::tanh(logits[cell] / loss.soft_cap) : 0;
      const double slope = loss.model_slope.empty() ? 1 : loss.model_slope[cell];
      y.push_back((loss.soft_cap > 0 ? loss.soft_cap * capped : logits[cell]) / loss.temperature);
      prediction.slope.push_back(slope * (1 - capped * capped) / loss.temperature);
    }
    const double top = std::ranges::max(y);
    double sum = 0;
    for (const double value : y) sum += std::exp(value - top);
    prediction.log_z = top + std::log(sum);
    for (const double value : y) {
      const double p = std::exp(value - prediction.log_z);
      prediction.p.push_back(p);
      prediction.softmax.push_back((1 + 2 * loss.z_loss * prediction.log_z) * p -
                                   loss.label_smoothing / vocab);
      prediction.entropy -= p * (value - prediction.log_z);
    }
  }
  return all;
}

Weights target_log_probabilities(const Batch& batch, const ProbeWeights& planted,
                                 const TokenLoss& loss) {
  const auto all = predictions(planted, loss);
  Weights rows;
  auto pair = batch.pairs.begin();
  for (const int targets : batch.targets) {
    auto& row = rows.emplace_back();
    for (int t = 0; t < targets; ++t, ++pair) {
      row.push_back(std::log(all[planted.carrier[pair->input]].p[pair->target]));
    }
  }
  return rows;
}

}  // namespace xray::detail
