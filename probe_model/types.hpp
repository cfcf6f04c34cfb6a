// LibTorch's floating types as the core knows them.
#pragma once

#include <ATen/record_function.h>

#include <optional>

#include "xray/support/precision.hpp"

namespace xray::detail {

std::optional<Precision> precision_of(at::ScalarType dtype);

/// While it lives, coarsens `coarsest` to the type of each gradient that a backward pass on this
/// thread handles. Casts that no gradient passes through, as for logging, do not count.
class BackwardTypes {
 public:
  explicit BackwardTypes(Precision& coarsest);
  BackwardTypes(const BackwardTypes&) = delete;
  BackwardTypes& operator=(const BackwardTypes&) = delete;
  ~BackwardTypes();

 private:
  Precision* outer_;
  at::CallbackHandle callback_;
};

}  // namespace xray::detail
