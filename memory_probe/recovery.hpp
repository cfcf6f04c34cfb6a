#pragma once

#include <c10/util/Exception.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "memory_probe/allocation_counter.hpp"

namespace xray::detail {

/// Runs `work`. If memory runs out, frees what the attempt left behind and returns the error's
/// text. LibTorch's CPU allocator throws a plain c10::Error, which only its text tells from others.
inline std::optional<std::string> out_of_memory_in(const std::function<void()>& work) {
  std::string message;
  try {
    work();
    return std::nullopt;
  } catch (const c10::Error& error) {
    message = error.msg();
    if (dynamic_cast<const c10::OutOfMemoryError*>(&error) == nullptr &&
        message.find("DefaultCPUAllocator: ") == std::string::npos) {
      throw;
    }
  }
  release_failed_backward();
  return message;
}

}  // namespace xray::detail
