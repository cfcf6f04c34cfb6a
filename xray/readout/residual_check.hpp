// Whether the whole gradient is what the measured weights and the declared loss give.
#pragma once

#include "xray/readout/gradient_rows.hpp"

namespace xray::detail {

/// Each part is its largest difference beyond rounding, relative to the size of the gradient there.
struct Residuals {
  /// The read columns of the embedding, outside the cells of the intended targets.
  double logits = 0;
  /// The embedding's other columns, and the head, against what the read columns imply.
  double carriers = 0;
  double head = 0;
  /// The relative error that rounding could hide in the head.
  double head_drift = 0;
  double min_cos = 1;
};

Residuals residuals_of(const GradientRows& gradient);

}  // namespace xray::detail
