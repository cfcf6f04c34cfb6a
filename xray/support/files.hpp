#pragma once

#include <cstdint>
#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <stdexcept>
#include <string>
#include <string_view>

namespace xray::detail {

inline constexpr uintmax_t kMaxJsonBytes = uintmax_t{512} << 20;
inline constexpr int kMaxJsonDepth = 32;

/// Writes the file whole or not at all. Throws std::runtime_error with the path and the reason.
void write_file(const std::filesystem::path& path, std::string_view content);

/// Throws what write_file would, so that a long job can fail before it starts.
void require_writable(const std::filesystem::path& path);

/// Throws std::invalid_argument if the file cannot be read or is larger than `max_bytes`.
std::string read_file(const std::filesystem::path& path, uintmax_t max_bytes = kMaxJsonBytes);

/// Reads a saved report, and names the file in any error.
template <class Saved>
Saved load_saved(const std::filesystem::path& path) {
  const std::string content = read_file(path);
  try {
    return Saved::from_json(content);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(path.string() + ": " + error.what());
  }
}

/// Throws std::invalid_argument for damaged or too deeply nested JSON.
nlohmann::json parse_json(std::string_view json);

}  // namespace xray::detail
