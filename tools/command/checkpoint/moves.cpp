#include "tools/command/checkpoint/moves.hpp"

#include <algorithm>
#include <cmath>

#include "xray/report/reading_causes.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;

constexpr double kLeastFloat16 = 0x1p-24;
constexpr double kLeastNormalFloat32 = 0x1p-126;

bool is_whole(double value) { return value == std::trunc(value); }

bool has_digits(double value, int bits) {
  int exponent = 0;
  return is_whole(std::frexp(value, &exponent) * (1 << bits));
}

}  // namespace

Moves::Moves(const Plan& plan, const Trained& trained)
    : plan_(plan), trained_(trained), columns_(plan.planted.vocab) {
  for (int a = 0; a < plan.planted.vocab && (fits_float16_ || fits_bfloat16_); ++a) {
    for (int j = 0; j < columns_.carriers; ++j) {
      const double move = trained.embedding.at(a, j);
      fits_float16_ &= has_digits(move, 11) && is_whole(move / kLeastFloat16);
      fits_bfloat16_ &= has_digits(move, 8);
    }
  }
}

std::pair<double, double> Moves::largest() const {
  // Under Adam the coarse moves are all alike, and under SGD the fine ones may have underflowed.
  std::pair<double, double> most;
  for (int a = 0; a < plan_.planted.vocab; ++a) {
    for (int b = 0; b < plan_.planted.vocab; ++b) {
      most = std::max(most, {std::abs(at(a, b, true)), std::abs(at(a, b, false))});
    }
  }
  return {most.second, most.first};
}

double Moves::largest_in_head() const {
  double most = 0;
  for (int id = 0; trained_.head && id < plan_.planted.vocab; ++id) {
    for (int c = 0; c < kCarriers; ++c) {
      most = std::max(most, std::abs(trained_.head->at(id, columns_.update_flags + c)));
    }
  }
  return most;
}

std::optional<Cause> Moves::hides_second_update() const {
  if (!head_moved()) {
    return Cause{
        "frozen-head",
        "the head did not move, or was not saved, so a second update would leave no trace.",
        "train and save every parameter of the probe. In float16, use a rate near 1."};
  }
  // That trace is about the product of the head's move and the embedding's.
  if (largest_in_head() * largest().first > 16 * underflow()) return std::nullopt;
  return Cause{"too-coarse",
               "at this rate, the saved type would lose the trace of a second update.",
               "train with a larger rate, such as 1, or save in float32."};
}

bool Moves::moved_again() const {
  for (int id = 0; id < plan_.planted.vocab; ++id) {
    for (int c = 0; c < kCarriers; ++c) {
      if (c != plan_.planted.carrier[id] &&
          trained_.embedding.at(id, columns_.update_flags + c) != 0) {
        return true;
      }
    }
  }
  return false;
}

std::optional<Cause> Moves::unreadable() const {
  if (!std::ranges::all_of(trained_.embedding.values, [](double x) { return std::isfinite(x); })) {
    return Cause{reading_cause::not_finite().id, "the saved embedding holds NaN or infinity.",
                 "look for a 0/0 in a micro-batch without targets, an overflow or an Adam step in "
                 "float16, and a damaged file."};
  }
  if (moved_again()) {
    return Cause{"several-updates",
                 "the weights moved more than once: a column that gets no gradient in the first "
                 "update has moved.",
                 "make one update over all rows: set the steps to 1, and the batch size times the "
                 "accumulation steps to the number of rows. If there was only one, turn off noise "
                 "such as NEFTune, and do not tie the head to the embedding."};
  }
  if (largest().first > 0) return std::nullopt;
  if (head_moved()) return reading_cause::frozen_embedding();
  return Cause{"no-update", "the weights did not move.",
               "turn warm-up off, since its first rate is zero, train the embedding too, and save "
               "after the update. In float16, a loss scaler may skip the first update, and a small "
               "rate leaves no trace."};
}

Precision Moves::stored_type() const {
  // A few small moves can fit both. Underflow then outweighs the difference.
  return fits_float16_ && (!fits_bfloat16_ || largest().first <= 256 * kLeastFloat16)
             ? Precision::float16
         : fits_bfloat16_ ? Precision::bfloat16
                          : Precision::float32;
}

double Moves::underflow() const { return fits_float16_ ? kLeastFloat16 / 2 : kLeastNormalFloat32; }

Precision Moves::computed_type(bool fine) const {
  const auto rounded_to_one = [&](int column) {
    for (int a = 0; a < plan_.planted.vocab; ++a) {
      if (trained_.embedding.at(a, columns_.type_tests + 2 * fine + column) !=
          at(a, kReservedIds, fine)) {
        return false;
      }
    }
    return true;
  };
  return rounded_to_one(0)   ? Precision::bfloat16
         : rounded_to_one(1) ? Precision::float16
                             : Precision::float32;
}

}  // namespace xray::checkpoint
