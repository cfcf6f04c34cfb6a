// Numbers and lists as messages write them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace xray::detail {

/// With this many significant digits: "0.857", "2e-16".
std::string rounded(double value, int digits = 3);

/// With this many digits after the point, and no sign on a zero.
std::string fixed(double value, int decimals);

/// "1 target", "5 targets".
std::string counted(long long count, std::string_view noun, std::string_view plural = "");

/// "2, 3 and 5"; a long list ends in "and 7 more".
std::string listed(const std::vector<int>& values);

/// Such as "512 B" or "1.50 MiB".
std::string byte_text(double bytes);

}  // namespace xray::detail
