// Joins byte strings into one, so that they can travel between processes.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace xray::detail {

using Fields = std::vector<std::string>;

/// Each field is written as its size, a colon and its bytes.
std::string pack(const Fields& fields);
Fields unpack(std::string_view packed);

/// Removes the first field from `packed` and returns it, if the whole field is there.
std::optional<std::string> take_field(std::string_view& packed);

}  // namespace xray::detail
