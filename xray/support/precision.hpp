#pragma once

#include <array>
#include <string_view>

namespace xray::detail {

/// From the finest to the coarsest, so that std::max picks the coarser.
enum class Precision { float64, float32, float16, bfloat16 };

struct PrecisionFacts {
  std::string_view name;
  /// The largest relative error of one rounding.
  double roundoff;
  /// The default tolerance on w · N. For the half types it is that of a weight which is read from a
  /// single entry of the gradient, and about twice the worst right run.
  double tolerance;
};

inline constexpr std::array<PrecisionFacts, 4> kPrecisions{{{"float64", 0x1p-53, 1e-9},
                                                            {"float32", 0x1p-24, 1e-5},
                                                            {"float16", 0x1p-11, 4e-3},
                                                            {"bfloat16", 0x1p-8, 2e-2}}};

inline const PrecisionFacts& facts(Precision type) { return kPrecisions[static_cast<int>(type)]; }
inline bool is_half(Precision type) { return type >= Precision::float16; }

/// The smallest factor, less 1, on all weights or on one micro-batch that a half type must show.
inline constexpr double kSmallestFactor = 2e-3;

/// The nearest number of this type, with ties to even and gradual underflow, but no overflow.
double round_to(Precision type, double value);

/// Throws std::invalid_argument for any other name than the four above.
Precision precision_named(std::string_view name);

}  // namespace xray::detail
