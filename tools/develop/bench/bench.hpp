// Each source of this folder registers its benchmarks; `tools/dev bench` runs one per process.
#pragma once

#include <functional>
#include <string>

namespace xray::bench {

struct Register {
  Register(const std::string& name, std::function<void()> run);
};

/// The median time of `repeats` calls.
double seconds(const std::function<void()>& work, int repeats = 5);

/// This process's largest resident size so far.
double peak_gigabytes();

/// Prints one figure beside its target.
void print(const std::string& what, double value, const std::string& unit,
           const std::string& target = "");

}  // namespace xray::bench
