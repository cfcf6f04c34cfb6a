#pragma once

#include <string>

namespace xray::detail {

std::string version();

}  // namespace xray::detail
