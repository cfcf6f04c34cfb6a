// Connects a LibTorch model to a LeakRecorder. When the user's backward pass arrives at a final
// hidden state, the gated passes run from there, inside it, while the graph still stands.
#pragma once

#include <torch/types.h>

#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "token_xray/measure_leaks.hpp"
#include "xray/leaks/leak_recorder.hpp"

namespace xray::detail {

LeakRequest leak_request(const Lengths& lengths, const LeakOptions& options);

/// A tensor's values, in order.
std::vector<int64_t> integers_of(const torch::Tensor& tensor);

/// Must be held by a shared pointer: hooks that outlive it do nothing.
class LeakTaps : public std::enable_shared_from_this<LeakTaps> {
 public:
  explicit LeakTaps(LeakRequest request) : recorder_("measure_leaks", std::move(request)) {}

  const LeakRecorder& recorder() const { return recorder_; }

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
  /// Where the gated passes start. The graph must not own them, or it would own itself.
  std::vector<torch::Tensor> sources_;
  /// Where they end: the table or, if that is frozen, each lookup's result.
  std::vector<torch::Tensor> anchors_;
};

}  // namespace xray::detail
