// One leak check in LibTorch, of the probe or of the user's own model. The caller reports the
// model's embedded ids and final hidden states. When the user's backward pass arrives at one of
// those, the extra backward passes run from inside it, before it frees the graph.
#pragma once

#include <torch/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "probe_model/measurements.hpp"
#include "token_xray/measure_leaks.hpp"
#include "xray/leaks/leak_recorder.hpp"

namespace xray::detail {

/// A tensor's values, in order.
std::vector<int64_t> integers_of(const torch::Tensor& tensor);

/// Must be held by a shared pointer: hooks that outlive it do nothing.
class LeakTrial : public std::enable_shared_from_this<LeakTrial> {
 public:
  /// `fixed_vocab` is the size of a vocabulary that cannot grow, or 0.
  LeakTrial(std::string_view operation, const Lengths& lengths, const LeakOptions& options,
            int64_t fixed_vocab = 0);

  LeakRecorder& recorder() { return recorder_; }
  /// Calls the step on the batch with gradients on.
  void run(const std::function<void(const Sequences&)>& step);
  LeakReport report() const;

  /// `embedded` is the rows of `table` for `ids`. Both calls do nothing without gradients.
  void on_embedded(const torch::Tensor& ids, const torch::Tensor& table,
                   const torch::Tensor& embedded, Marks marks);
  /// The final hidden state for the ids that this thread embedded last.
  void on_hidden(const torch::Tensor& hidden);

 private:
  struct Lookup {
    int forward = kNobody;
    std::vector<int64_t> shape;
  };

  void search(int forward, size_t source, const torch::Tensor& signal);

  std::recursive_mutex mutex_;
  LeakRecorder recorder_;
  std::map<std::thread::id, Lookup> last_;
  /// The hidden states at which gated passes start. A hook that owned one would never be freed.
  std::vector<torch::Tensor> sources_;
  /// The tensors at which they end: the table or, if that is frozen, each lookup's result.
  std::vector<torch::Tensor> anchors_;
};

/// Runs the user's step on one rank or, if that is null, in this process.
using StepOn = std::function<void(Probe&, const Sequences&, torch::optim::Optimizer&, Rank*)>;

/// The leak check on the probe, wherever it runs.
LeakReport measure_probe_leaks(std::string_view operation, const StepOn& step,
                               const Lengths& lengths, const LeakOptions& options,
                               const Launcher& launch = {});

}  // namespace xray::detail
