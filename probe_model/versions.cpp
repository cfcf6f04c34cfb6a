#include "probe_model/versions.hpp"

#include <torch/version.h>

namespace xray::detail {

std::string libtorch_version() { return TORCH_VERSION; }

}  // namespace xray::detail
