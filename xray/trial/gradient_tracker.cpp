#include "xray/trial/gradient_tracker.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace xray::detail {
namespace {

using Kind = GradientChange::Kind;

double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

}  // namespace

GradientChange GradientTracker::see(std::span<const double> sample, Precision stored) {
  if (std::ranges::all_of(sample, [](double value) { return value == 0; })) sample = {};
  if (std::ranges::equal(sample, last_)) return {};
  const std::vector<double> before = std::exchange(last_, {sample.begin(), sample.end()});
  if (sample.empty()) return {Kind::cleared};
  if (before.size() != sample.size()) return {Kind::other};

  const double factor = dot(sample, before) / dot(before, before);
  // A few roundings, and in float16 the spacing of the numbers below its normal range.
  const double relative = std::max(8 * facts(stored).roundoff, 1e-12);
  const double absolute = stored == Precision::float16 ? 0x1p-24 : 0;
  const auto scales_to = [&](double was, double is) {
    return std::abs(is - factor * was) <= relative * std::abs(is) + absolute;
  };
  if (std::ranges::equal(before, sample, scales_to)) return {Kind::scaled, factor};
  return {Kind::other};
}

}  // namespace xray::detail
