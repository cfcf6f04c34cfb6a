#include "xray/support/version.hpp"

namespace xray::detail {

std::string version() { return TOKEN_XRAY_VERSION; }

}  // namespace xray::detail
