#include "xray/tracing/probe_weights.hpp"

#include <algorithm>
#include <cassert>
#include <cmath>
#include <numeric>

#include "xray/support/shuffle.hpp"

namespace xray::detail {
namespace {

/// Every number is a sum of four squares (Lagrange).
std::array<int, kFillers> four_squares(int sum) {
  for (int a = 0;; ++a) {
    for (int b = 0; b <= a; ++b) {
      for (int c = 0; c <= b; ++c) {
        const int rest = sum - a * a - b * b - c * c;
        const int d = std::lround(std::sqrt(std::max(rest, 0)));
        if (d * d == rest && d <= c) return {a, b, c, d};
      }
    }
  }
}

}  // namespace

ProbeWeights make_probe_weights(const Batch& batch, const ProbeSettings& settings) {
  const int vocab = batch.vocab;
  const bool float16 =
      settings.stored == Precision::float16 || settings.computed == Precision::float16;
  ProbeWeights planted{.vocab = vocab,
                       .hidden = (vocab + kCarriers + kFillers + 7) / 8 * 8,
                       .shrink = settings.shrink.value_or(float16 ? 1 : 1024)};
  planted.fillers = four_squares(planted.hidden - 1);

  std::mt19937_64 random(batch.layout.seed);
  for (const int place : permutation(vocab, random)) planted.carrier.push_back(place % kCarriers);

  // Where many tokens add into one half-precision cell, a weight absorbs the small softmax terms
  // that follow it. Ordinary ids then get e^-5 of the probability, so that little can be lost.
  const bool lossy = !batch.unique_ids && (is_half(settings.stored) || float16);
  const double ordinary = -std::round(std::log(vocab) + (lossy ? 5 : 0));
  constexpr std::array<double, kSinks> kSinkLogits{0, -0.5, -1.5};
  random.seed(settings.logit_seed);
  for (int c = 0; c < kCarriers; ++c) {
    for (int id = 0; id < vocab; ++id) {
      const int sink = id - batch.first_sink();
      const double logit = sink >= 0 && sink < kSinks
                               ? kSinkLogits[(sink + c) % kSinks]
                               : ordinary + (static_cast<int>(random() % 17) - 8) / 16.0;
      planted.logits.push_back(logit + (c - 3) / 4.0);
    }
  }
  return planted;
}

std::vector<double> embedding_weights(const ProbeWeights& planted) {
  std::vector<double> weights(static_cast<size_t>(planted.vocab) * planted.hidden);
  for (size_t id = 0; id < planted.vocab; ++id) {
    double* carriers = &weights[id * planted.hidden + planted.vocab];
    carriers[planted.carrier[id]] = planted.shrink;
    for (int j = 0; j < kFillers; ++j)
      carriers[kCarriers + j] = planted.fillers[j] * planted.shrink;
  }
  return weights;
}

std::vector<double> norm_gain(const ProbeWeights& planted) {
  std::vector<double> gain(planted.hidden);
  std::fill_n(gain.begin(), planted.vocab, 1.0);
  std::fill_n(gain.begin() + planted.vocab, kCarriers, 1 / planted.shrink);
  return gain;
}

std::vector<double> head_weights(const ProbeWeights& planted) {
  std::vector<double> weights(static_cast<size_t>(planted.vocab) * planted.hidden);
  for (size_t id = 0; id < planted.vocab; ++id) {
    double* row = &weights[id * planted.hidden];
    row[id] = 1;
    for (int c = 0; c < kCarriers; ++c) {
      row[planted.vocab + c] = planted.logits_of(c)[id] * planted.shrink;
    }
  }
  return weights;
}

std::array<double, kCarriers + kFillers> carrier_gradient(const ProbeWeights& planted, int id,
                                                          std::span<const double> summed_row) {
  std::array<double, kCarriers + kFillers> gradient{};
  for (int c = 0; c < kCarriers; ++c) {
    gradient[c] = std::transform_reduce(summed_row.begin(), summed_row.end(),
                                        planted.logits_of(c).begin(), 0.0);
  }
  // The norm removes the part along the embedding row itself.
  const double along = gradient[planted.carrier[id]] / planted.hidden;
  gradient[planted.carrier[id]] -= along;
  for (int j = 0; j < kFillers; ++j) gradient[kCarriers + j] = -planted.fillers[j] * along;
  return gradient;
}

void backpropagate(const ProbeWeights& planted, std::span<const double> summed,
                   std::span<double> embedding, std::span<double> head) {
  const size_t vocab = planted.vocab;
  const size_t hidden = planted.hidden;
  assert(summed.size() == vocab * vocab && embedding.size() == vocab * hidden &&
         head.size() == embedding.size());
  const double scale = 1 / planted.shrink;
  std::vector<double> by_carrier(kCarriers * vocab);
  for (size_t a = 0; a < vocab; ++a) {
    const auto row = summed.subspan(a * vocab, vocab);
    double* pooled = &by_carrier[planted.carrier[a] * vocab];
    double* out = &embedding[a * hidden];
    for (size_t b = 0; b < vocab; ++b) {
      out[b] = row[b] * scale;
      pooled[b] += out[b];
    }
    out += vocab;
    for (const double value : carrier_gradient(planted, a, row)) *out++ = value * scale;
    std::fill_n(out, hidden - vocab - kCarriers - kFillers, 0.0);
  }
  std::ranges::fill(head, 0.0);
  for (size_t b = 0; b < vocab; ++b) {
    for (int c = 0; c < kCarriers; ++c) head[b * hidden + vocab + c] = by_carrier[c * vocab + b];
  }
}

}  // namespace xray::detail
