// token-xray doctor: versions, and whether the allocator settings take effect.
#include <algorithm>
#include <iomanip>
#include <iostream>
#include <utility>

#include "memory_probe/allocator_parser.hpp"
#include "probe_model/versions.hpp"
#include "tools/command/cli/command.hpp"
#include "xray/support/require.hpp"
#include "xray/support/version.hpp"

namespace xray::cli {
namespace {

using detail::Platform;
using detail::shown;
using detail::Vendor;

std::optional<std::string> torch_option;
std::optional<std::string> platform_option;
std::optional<std::string> gpu_option;

const std::map<std::string, Platform> kPlatforms{
    {"linux", Platform::native_linux}, {"wsl", Platform::wsl}, {"windows", Platform::windows}};
const std::map<std::string, Vendor> kVendors{{"nvidia", Vendor::nvidia}, {"amd", Vendor::amd}};

template <class Value>
std::string name_of(const std::map<std::string, Value>& names, Value value) {
  return std::ranges::find(names, value, [](const auto& entry) { return entry.second; })->first;
}

void print(const std::string& label, const std::string& value) {
  std::cout << std::left << std::setw(15) << label << value << '\n';
}

void print(std::string label, const std::vector<std::string>& lines) {
  for (const std::string& line : lines) print(std::exchange(label, ""), line);
}

detail::Installation asked_for(detail::Installation installation) {
  if (torch_option) installation.torch = detail::torch_release(*torch_option);
  if (platform_option) {
    detail::require(kPlatforms.contains(*platform_option),
                    "doctor: --platform is linux, wsl or windows, not ", shown(*platform_option),
                    ".");
    installation.platform = kPlatforms.at(*platform_option);
  }
  if (gpu_option) {
    detail::require(kVendors.contains(*gpu_option), "doctor: --gpu is nvidia or amd, not ",
                    shown(*gpu_option), ".");
    installation.vendor = kVendors.at(*gpu_option);
  }
  return installation;
}

ExitStatus doctor() {
  const detail::Installation here = detail::this_installation();
  const detail::Installation asked = asked_for(here);
  const std::optional<std::string> parsed = detail::setting_in_force();
  const detail::AllocatorAdvice advice = detail::advise(asked, detail::check_option);
  const std::string expected = advice.obeyed ? asked.variables.at(*advice.obeyed) : "";

  print("token-xray", detail::version());
  print("LibTorch", detail::libtorch_version());
  print("accelerator", detail::accelerator_name().value_or(
                           "none: in this LibTorch, allocator settings are parsed but not used"));
  print("advice for",
        detail::text("torch ", asked.torch.first, ".", asked.torch.second, ", ",
                     name_of(kPlatforms, asked.platform), ", ", name_of(kVendors, asked.vendor)));
  std::cout << '\n';

  std::string order;
  for (const std::string& name : advice.order) order += (order.empty() ? "" : ", else ") + name;
  print("reads", order);
  std::vector<std::string> settings;
  settings.reserve(asked.variables.size());
  for (const auto& [name, value] : asked.variables) settings.push_back(name + "=" + shown(value));
  print("you set", settings.empty() ? std::vector<std::string>{"nothing"} : settings);
  print("obeys", advice.obeyed.value_or("no variable: the defaults hold"));
  if (asked.torch == here.torch) {
    print("parser", parsed ? "took " + shown(*parsed) : "refuses the setting");
    if (parsed && *parsed != expected) {
      throw std::runtime_error(
          "doctor: this LibTorch does not follow the rules above, so there is "
          "no advice. The line `parser` is what is in force.");
    }
  }
  if (!settings.empty()) print("takes effect", advice.problems.empty() ? "yes" : "no");
  print("", advice.problems);
  std::cout << '\n';
  print("what to set",
        advice.commands.empty() ? std::vector<std::string>{"nothing"} : advice.commands);
  print("", advice.reason);
  return advice.problems.empty() ? kAsExpected : kFinding;
}

const Register registered(
    80, {"doctor",
         "Print versions, and whether your allocator settings take effect",
         {{"--torch", "Advise for this version of torch, such as 2.9", &torch_option},
          {"--platform", "Advise for linux, wsl or windows", &platform_option},
          {"--gpu", "Advise for nvidia or amd", &gpu_option}},
         doctor});

}  // namespace
}  // namespace xray::cli
