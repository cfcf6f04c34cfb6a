#pragma once

#include <string>

namespace xray::detail {

std::string libtorch_version();

}  // namespace xray::detail
