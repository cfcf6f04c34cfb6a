#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

#include "xray/tracing/layout.hpp"

namespace xray::detail {

/// The most tokens in a saved file: a step may add a BOS and an EOS to sequences of one token.
inline constexpr int64_t kMaxSeenTokens = 3 * kMaxTokens;

/// Checks that what a panel holds for drawing has the types and shapes that docs/export.schema.json
/// describes. A panel may hold nothing to draw. Throws std::invalid_argument, naming `owner`.
void require_members(bool of_leaks, const nlohmann::json& members, std::string_view owner);

}  // namespace xray::detail
