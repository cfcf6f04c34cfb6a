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
  /// The default tolerance on w · N: for the half types, about twice the worst right run.
  double tolerance;
};

inline constexpr std::array<PrecisionFacts, 4> kPrecisions{{{"float64", 0x1p-53, 1e-9},
                                                            {"float32", 0x1p-24, 1e-5},
                                                            {"float16", 0x1p-11, 4e-3},
                                                            {"bfloat16", 0x1p-8, 2e-2}}};

inline const PrecisionFacts& facts(Precision type) { return kPrecisions[static_cast<int>(type)]; }
inline bool is_half(Precision type) { return type >= Precision::float16; }

/// Throws std::invalid_argument for any other name than the four above.
Precision precision_named(std::string_view name);

}  // namespace xray::detail
