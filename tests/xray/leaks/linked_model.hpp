// A stand-in for a model whose Jacobian is known: the signal at one place arrives at another with
// the strength that `link` gives.
#pragma once

#include <functional>
#include <vector>

#include "xray/leaks/leak_recorder.hpp"

namespace xray::detail {

using Link = std::function<double(int from, int into)>;

struct LinkedRun {
  explicit LinkedRun(LeakRequest request) : recorder("measure_leaks", std::move(request)) {}

  /// All sequences, end to end.
  std::vector<int64_t> joined() const {
    std::vector<int64_t> ids;
    for (const auto& one : recorder.batch().sequences())
      ids.insert(ids.end(), one.begin(), one.end());
    return ids;
  }

  /// One forward and backward pass. The signal is 1 everywhere unless it is given.
  LeakReport run(const std::vector<int64_t>& ids, int length, const Link& link, Marks marks = {},
                 std::vector<double> signal = {}) {
    const int size = static_cast<int>(ids.size());
    if (signal.empty()) signal.assign(size, 1);
    const int forward = recorder.embedded(ids, length);
    recorder.mark(forward, std::move(marks));
    recorder.backward(forward, signal, [&](const std::vector<double>& gate) {
      ++passes;
      std::vector<double> norms(size);
      for (int from = 0; from < size; ++from) {
        if (gate[from] == 0) continue;
        const int row = from - from % length;
        for (int into = crosses_rows ? 0 : row; into < (crosses_rows ? size : row + length);
             ++into) {
          norms[into] += gate[from] * signal[from] * link(from, into);
        }
      }
      return std::vector<Arrival>{{forward, norms}};
    });
    return recorder.finish();
  }

  LeakRecorder recorder;
  bool crosses_rows = false;
  int passes = 0;
};

inline double causal(int from, int into) { return into <= from ? 1 : 0; }

/// Causal inside each block of this many places.
inline Link blocks_of(int size) {
  return [size](int from, int into) { return from / size == into / size ? causal(from, into) : 0; };
}

inline std::string main_cause(const LeakReport& report) {
  const Verdict verdict = check_no_leak(report);
  return verdict.causes.empty() ? "" : verdict.causes.front().id;
}

}  // namespace xray::detail
