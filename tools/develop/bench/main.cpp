#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <vector>

#include "tools/develop/bench/bench.hpp"

namespace xray::bench {
namespace {

std::map<std::string, std::function<void()>>& benchmarks() {
  static std::map<std::string, std::function<void()>> registered;
  return registered;
}

}  // namespace

Register::Register(const std::string& name, std::function<void()> run) {
  benchmarks().emplace(name, std::move(run));
}

double seconds(const std::function<void()>& work, int repeats) {
  std::vector<double> times;
  for (int i = 0; i < repeats; ++i) {
    const auto start = std::chrono::steady_clock::now();
    work();
    times.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

double peak_gigabytes() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_maxrss * 1024 / 1e9;
}

void print(const std::string& what, double value, const std::string& unit,
           const std::string& target) {
  std::printf("  %-60s %9.3g %-6s %s\n", what.c_str(), value, unit.c_str(),
              target.empty() ? "" : ("target: " + target).c_str());
  std::fflush(stdout);
}

}  // namespace xray::bench

/// Runs the named benchmark, or lists the names.
int main(int argc, char** argv) {
  const auto& benchmarks = xray::bench::benchmarks();
  if (argc == 1) {
    for (const auto& [name, run] : benchmarks) std::puts(name.c_str());
    return 0;
  }
  const auto found = benchmarks.find(argv[1]);
  if (found == benchmarks.end()) {
    std::fprintf(stderr, "token-xray-bench: no benchmark is named %s\n", argv[1]);
    return 2;
  }
  found->second();
}
