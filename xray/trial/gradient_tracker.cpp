#include "xray/trial/gradient_tracker.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "xray/updates/weight_tracker.hpp"

namespace xray::detail {
namespace {

using Kind = GradientChange::Kind;

double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

GradientChange GradientTracker::see(std::span<const double> sample) {
  if (std::ranges::all_of(sample, [](double value) { return value == 0; })) sample = {};
  if (std::ranges::equal(sample, last_)) return {};
  const std::vector<double> before = std::exchange(last_, {sample.begin(), sample.end()});
  if (sample.empty()) return {Kind::cleared};
  if (before.size() != sample.size() || !std::isfinite(dot(sample, before))) return {Kind::other};

  // Allow a few roundings of the values' type, and the spacing of float16's smallest numbers.
  const Precision type = type_of_values(sample);
  const double relative = std::max(8 * facts(type).roundoff, 1e-12);
  const auto fits_float16 = [](double value) { return std::fmod(value, 0x1p-24) == 0; };
  const double absolute = is_half(type) && std::ranges::all_of(sample, fits_float16) ? 0x1p-24 : 0;
  // All entries count alike, so that their roundings average out. Those that underflow count less.
  double sum = 0;
  double count = 0;
  for (size_t i = 0; i < sample.size(); ++i) {
    if (before[i] == 0) continue;
    const double share = absolute > 0 ? std::min(std::abs(sample[i]) * 0x1p14, 1.0) : 1;
    sum += share * share * sample[i] / before[i];
    count += share * share;
  }
  const double factor = sum / count;
  const auto scales_to = [&](double was, double is) {
    return std::abs(is - factor * was) <= relative * std::abs(is) + absolute;
  };
  if (std::ranges::equal(before, sample, scales_to)) return {Kind::scaled, factor};
  const double limit = std::abs(std::ranges::max(sample, {}, [](double x) { return std::abs(x); }));
  const auto clips_to = [&](double was, double is) { return is == std::clamp(was, -limit, limit); };
  if (std::ranges::equal(before, sample, clips_to))
    return {Kind::clipped_by_value, dot(sample, before) / dot(before, before)};
  return {Kind::other};
}

double GradientTracker::dot_with(std::span<const double> values) const {
  return values.size() == last_.size() ? dot(last_, values) : 0;
}

double GradientTracker::largest() const {
  double largest = 0;
  for (const double value : last_) largest = std::max(largest, std::abs(value));
  return largest;
}

}  // namespace xray::detail
