#include "xray/readout/precise_weights.hpp"

#include <map>
#include <set>
#include <tuple>

namespace xray::detail {
namespace {

/// The root mean square of a rounding's relative error, over all mantissas, in roundoffs.
constexpr double kTypicalRounding = 0.425;
/// A mean of many roundings is this many standard deviations off less than once in a million.
constexpr double kDeviations = 5;
/// Nine roundings scatter this much. More means that the step has rounded the logits themselves.
constexpr double kLargestScatter = 3;
/// What float32, and the planted probabilities' distance from a sum of 1, can add.
constexpr double kFloat32Error = 3e-5;
/// A half-precision log-softmax rounds its sum too, which shows in log-probabilities above this.
constexpr double kHighestLogProbability = -4;
constexpr double kLowestLogProbability = -17;

/// A column whose entries round independently of those in the other chosen columns.
struct Column {
  int id;
  /// The relative change of p when log p is rounded to the half type.
  double shift;
};

struct Columns {
  /// Those that give the weight, and those in which a rounded log p stands out.
  std::vector<Column> averaged;
  std::vector<Column> shifted;
  /// Whether rounding log p leaves the averaged columns as they are.
  bool exact = false;
};

Columns columns_of(const GradientRows& gradient, const Prediction& prediction) {
  const double spread = gradient.loss.label_smoothing / gradient.vocab;
  Columns columns;
  std::set<long> sizes;
  for (int b = 0; b < gradient.vocab; ++b) {
    const double log_p = std::log(prediction.p[b]);
    const double size = std::abs(prediction.softmax[b]);
    // Where label smoothing outweighs p, the entries are all alike.
    if (!(log_p > kLowestLogProbability) || prediction.p[b] < 2 * spread) continue;
    // Entries of nearly one size round alike.
    if (!sizes.insert(std::lround(512 * std::log(size))).second) continue;
    const double shift = std::expm1(round_to(gradient.type, log_p) - log_p);
    const Column column{b, shift * prediction.p[b] / prediction.softmax[b]};
    columns.averaged.push_back(column);
    if (std::abs(shift) > 3 * facts(gradient.type).roundoff) columns.shifted.push_back(column);
  }
  const auto moves = [](const Column& column) { return std::abs(column.shift) > kFloat32Error; };
  columns.exact = 8 * std::ranges::count_if(columns.averaged, moves) < std::ssize(columns.averaged);
  if (!columns.exact) return columns;
  // In float16 the large entries are needed, since the small ones underflow.
  const double highest = gradient.type == Precision::bfloat16 ? kHighestLogProbability : 0;
  std::erase_if(columns.averaged, [&](const Column& column) {
    return moves(column) || std::log(prediction.p[column.id]) > highest;
  });
  return columns;
}

/// One entry of a row, and the weight that it alone would give.
struct Entry {
  double value;
  double weight;
  /// The most that one rounding changes it, relative to its size, and the variance of that.
  double bound;
  double variance;
  double shift;
};

/// The entries of row a in these columns and in its target's, unless they have underflowed.
std::vector<Entry> entries_of(const GradientRows& gradient, int a, std::vector<Column> columns) {
  const Cell& cell = gradient.rows[a].cells[0];
  const Prediction& prediction = gradient.prediction(a);
  const double roundoff = facts(gradient.type).roundoff;
  const double underflow =
      gradient.underflow * std::max(1.0, std::abs(cell.weight)) + gradient.tensors.underflow;
  std::erase_if(columns, [&](const Column& column) { return column.id == cell.target; });
  columns.push_back({cell.target, 0});
  std::vector<Entry> entries;
  for (const auto [b, shift] : columns) {
    const double own = b == cell.target ? 1 - gradient.loss.label_smoothing : 0;
    const double per_weight = prediction.slope[b] * (prediction.softmax[b] - own);
    const double lost = underflow / std::abs(cell.weight * per_weight);
    const double value = gradient.entry(a, b);
    // Some kernels leave out the smallest entries.
    if (value == 0 || !(lost < 0.125)) continue;
    entries.push_back({value, value / per_weight, roundoff + lost,
                       std::pow(kTypicalRounding * roundoff, 2) + lost * lost / 3, shift});
  }
  return entries;
}

struct Mean {
  double weight = 0;
  /// The relative error of the weight after one rounding: its variance, and the most it can be.
  double variance = 0;
  double bound = 0;
  /// The sum of the entries' squared distances from the weight, in standard deviations.
  double squares = 0;
};

/// `shifted` says whether to assume that log p was rounded.
Mean mean_of(const std::vector<Entry>& entries, bool shifted) {
  const auto weight_of = [&](const Entry& entry) {
    return entry.weight / (shifted ? 1 + entry.shift : 1);
  };
  Mean mean;
  double information = 0;
  for (const Entry& entry : entries) information += 1 / entry.variance;
  mean.variance = 1 / information;
  for (const Entry& entry : entries) {
    mean.weight += weight_of(entry) * mean.variance / entry.variance;
    mean.bound += entry.bound * mean.variance / entry.variance;
  }
  for (const Entry& entry : entries) {
    mean.squares += std::pow(weight_of(entry) / mean.weight - 1, 2) / entry.variance;
  }
  return mean;
}

/// If each entry was rounded once, it confines the weight to an interval, and n such intervals
/// overlap in about 2/n of their width. After a second rounding they do not all overlap.
std::optional<RowWeight> overlap_of(const std::vector<Entry>& entries) {
  constexpr size_t kFewest = 40;
  constexpr Precision kType = Precision::bfloat16;
  double low = 0;
  double high = INFINITY;
  for (const Entry& entry : entries) {
    if (round_to(kType, entry.value) != entry.value) return std::nullopt;
    const double half_step = std::ldexp(facts(kType).roundoff, std::ilogb(entry.value));
    const double reach = half_step / std::abs(entry.value) + kFloat32Error;
    low = std::max(low, std::abs(entry.weight) * (1 - reach));
    high = std::min(high, std::abs(entry.weight) * (1 + reach));
  }
  if (entries.size() < kFewest || low > high) return std::nullopt;
  return RowWeight{std::copysign((low + high) / 2, entries[0].weight),
                   (high - low) / (high + low) + kFloat32Error};
}

bool has_one_token(const Row& row) {
  return row.tokens == 1 && row.cells.size() == 1 && row.cells[0].weight != 0;
}

}  // namespace

PreciseWeights precise_weights(const GradientRows& gradient) {
  PreciseWeights found{.rows = std::vector<std::optional<RowWeight>>(gradient.vocab)};
  const double roundoff = facts(gradient.type).roundoff;
  std::map<int, Columns> by_carrier;
  std::vector<std::tuple<int, Mean, std::optional<RowWeight>>> rows;
  double squares = 0;
  double squares_if_shifted = 0;
  double freedom = 0;
  // Over the columns in which a rounded log p stands out: the squares of what was seen, and of what
  // that rounding would do.
  double seen_shift = 0;
  double full_shift = 0;
  bool exact = true;
  for (int a = 0; a < gradient.vocab; ++a) {
    if (!has_one_token(gradient.rows[a])) continue;
    const auto [place, added] = by_carrier.try_emplace(gradient.planted.carrier[a]);
    if (added) place->second = columns_of(gradient, gradient.prediction(a));
    const Columns& columns = place->second;
    const std::vector<Entry> entries = entries_of(gradient, a, columns.averaged);
    if (entries.empty()) continue;
    const Mean mean = mean_of(entries, false);
    exact &= columns.exact;
    squares += mean.squares;
    squares_if_shifted += mean_of(entries, true).squares;
    freedom += entries.size() - 1;
    for (const Entry& entry : entries_of(gradient, a, columns.shifted)) {
      if (entry.bound > std::abs(entry.shift) / 2) continue;
      seen_shift += std::pow(entry.weight / mean.weight - 1, 2);
      full_shift += entry.shift * entry.shift;
    }
    const bool in_bfloat16 = gradient.type == Precision::bfloat16;
    rows.emplace_back(a, mean, in_bfloat16 ? overlap_of(entries) : std::nullopt);
  }
  found.scatter = std::sqrt(squares / std::max(freedom, 1.0));
  // Only the planted probabilities have a column that settles it.
  const bool settled = exact && full_shift > 0;
  found.half_softmax = !settled || seen_shift > full_shift / 4;
  // Other probabilities are changed by a half-precision log-softmax, and partly all alike.
  const bool float16 = gradient.type == Precision::float16;
  const bool rounds_log_p =
      !exact && (float16 ? found.scatter > 1.2 : squares_if_shifted < 1.5 * squares);
  if (!exact && (!(found.scatter <= kLargestScatter) || rounds_log_p)) return found;

  // A half-precision loss rounds the factor of each of its terms.
  const bool other_terms = gradient.loss.label_smoothing > 0 || gradient.loss.z_loss > 0;
  const double common =
      other_terms && found.half_softmax && (settled || float16) ? 2 * roundoff : 0;
  const double roundings = std::max(found.scatter, 1.0);
  for (const auto& [a, mean, overlap] : rows) {
    const double error =
        common + roundings * std::min(kDeviations * std::sqrt(mean.variance), 2 * mean.bound);
    const double gap = std::abs(mean.weight / gradient.rows[a].cells[0].weight - 1);
    found.misfit = std::max(found.misfit, gap - error);
    if (overlap && overlap->error + common < error) {
      found.rows[a] = {overlap->weight, overlap->error + common};
    } else if (error < gradient.tolerance) {
      found.rows[a] = {mean.weight, error};
    }
  }
  return found;
}

std::optional<double> apparent_smoothing(const GradientRows& gradient, double scatter) {
  if (scatter <= kLargestScatter) return std::nullopt;
  // Smoothing adds the same to every entry, which is clearest where p is smallest.
  double product = 0;
  double square = 0;
  for (int a = 0; a < gradient.vocab; ++a) {
    if (!has_one_token(gradient.rows[a])) continue;
    const Cell& cell = gradient.rows[a].cells[0];
    const Prediction& prediction = gradient.prediction(a);
    const int b = std::ranges::min_element(prediction.p) - prediction.p.begin();
    if (b == cell.target) continue;
    const double lack =
        cell.weight * prediction.softmax[b] - gradient.entry(a, b) / prediction.slope[b];
    product += lack * gradient.vocab * cell.weight;
    square += cell.weight * cell.weight;
  }
  TokenLoss smoothed = gradient.loss;
  smoothed.label_smoothing += product / square;
  // In float16 the smoothing term can underflow, and then rounds alike in every entry, twice.
  const double by_underflow = 2 * gradient.underflow * gradient.vocab / gradient.unit;
  if (!(std::abs(product / square) > kSmallestFactor / 2 + by_underflow &&
        std::abs(smoothed.label_smoothing) < 1)) {
    return std::nullopt;
  }
  const GradientRows other(gradient.batch, gradient.planted, smoothed, gradient.tensors);
  if (!(precise_weights(other).scatter < scatter / 2)) return std::nullopt;
  return smoothed.label_smoothing;
}

}  // namespace xray::detail
