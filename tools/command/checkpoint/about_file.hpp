#pragma once

#include <filesystem>
#include <stdexcept>

namespace xray::checkpoint {

/// Calls `read`, and puts the path in front of its complaint about bad input.
template <class Read>
auto about_file(const std::filesystem::path& path, const Read& read) {
  try {
    return read();
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument(path.string() + ": " + error.what());
  }
}

}  // namespace xray::checkpoint
