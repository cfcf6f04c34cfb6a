#pragma once

#include <mutex>
#include <string_view>

#include "probe_model/trial.hpp"
#include "xray/updates/update_recorder.hpp"

namespace xray::detail {

/// Runs a loop on a trial's probe with a real SGD, and tells an UpdateRecorder what happens.
class UpdateWatch {
 public:
  /// The trial must be planted with shrink_for(updating).
  UpdateWatch(std::string_view operation, Trial& trial, const LoopOptions& updating,
              const Options& options, bool one_update);

  void run(const Step& loop);

  /// After run(), one of these, as `one_update` says.
  Update update() { return recorder_.update(conditions()); }
  Epoch epoch() { return recorder_.epoch(conditions()); }

 private:
  class Hooks;

  Conditions conditions() const;
  bool embedding_changed() const;
  void look();
  void before_forward(const torch::Tensor& ids);
  void before_step(const torch::optim::Optimizer& optimizer);

  /// Passes may run on several threads.
  std::mutex mutex_;
  Trial& trial_;
  double lr_;
  UpdateRecorder recorder_;
  /// Every parameter of the probe, with the values that it is to have at a forward pass.
  std::vector<torch::Tensor> parameters_;
  std::vector<torch::Tensor> values_;
};

}  // namespace xray::detail
