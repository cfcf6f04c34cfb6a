#include "memory_probe/allocator_parser.hpp"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <c10/core/AllocatorConfig.h>
#include <sys/utsname.h>

#include <array>
#include <cstdlib>

#include "probe_model/versions.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

constexpr std::array kVariables{kCudaVariable, kHipVariable, kGenericVariable};

/// The options that only the CUDA and ROCm builds register, and so a CPU build does not list.
constexpr std::array<std::string_view, 11> kGpuKeys{"backend",
                                                    "graph_capture_record_stream_reuse",
                                                    "per_process_memory_fraction",
                                                    "pinned_free_catch_all",
                                                    "pinned_num_register_threads",
                                                    "pinned_reserve_segment_size_mb",
                                                    "pinned_use_cuda_host_register",
                                                    "pinned_use_hip_host_register",
                                                    "release_lock_on_cudamalloc",
                                                    "release_lock_on_hipmalloc",
                                                    "throw_on_cudamalloc_oom"};

bool on_wsl() {
  utsname system{};
  uname(&system);
  const std::string_view release = system.release;
  return release.find("microsoft") != release.npos || release.find("Microsoft") != release.npos;
}

}  // namespace

Installation this_installation() {
  Installation installation{
      .torch = torch_release(libtorch_version()),
      .platform = on_wsl() ? Platform::wsl : Platform::native_linux,
      .vendor = at::detail::getCUDAHooks().hasROCM() ? Vendor::amd : Vendor::nvidia};
  for (const char* name : kVariables) {
    if (const char* value = std::getenv(name)) installation.variables[name] = value;
  }
  return installation;
}

std::optional<std::string> accelerator_name() {
  const auto type = at::accelerator::getAccelerator();
  if (!type) return std::nullopt;
  return text(c10::DeviceTypeName(*type, true), ", devices: ", +at::accelerator::deviceCount());
}

std::optional<std::string> setting_in_force() {
  try {
    return c10::CachingAllocator::getAllocatorSettings();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::optional<std::string> check_option(const std::string& option) {
  // LibTorch parses the environment first, and again on every call for as long as that fails.
  for (const char* name : kVariables) unsetenv(name);
  if (option.find(':') == option.npos && option.find_first_not_of(" \t\r\n") != option.npos) {
    return "an option is written key:value";
  }
  try {
    c10::CachingAllocator::setAllocatorSettings(option);
  } catch (const c10::ValueError& error) {
    std::string reason = error.msg();
    if (reason.ends_with('.')) reason.pop_back();
    return "LibTorch answers " + shown(reason);
  } catch (const std::exception&) {
    return "LibTorch cannot parse it";
  }
  const c10::CachingAllocator::ConfigTokenizer tokens(option);
  if (tokens.size() == 0 || std::ranges::count(kGpuKeys, tokens[0]) > 0 ||
      c10::CachingAllocator::AcceleratorAllocatorConfig::getKeys().contains(tokens[0])) {
    return std::nullopt;
  }
  return "LibTorch " + libtorch_version() + " has no option of that name";
}

}  // namespace xray::detail
