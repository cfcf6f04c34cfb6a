// Data-parallel steps, measured on real processes.
#pragma once

#include <functional>
#include <memory>
#include <source_location>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <typeinfo>

#include "token_xray/measure.hpp"
#include "token_xray/ranks.hpp"
#include "token_xray/samplers.hpp"

namespace c10d {
class Reducer;
}

namespace xray {

/// DistributedDataParallel, on LibTorch's own c10d::Reducer: the backward pass of anything computed
/// through it averages the gradients over all ranks. It must outlive that backward pass.
class Ddp {
 public:
  /// Restores the setting when it goes out of scope.
  class [[nodiscard]] NoSync {
   public:
    NoSync(bool& sync, bool skip) : sync_(sync), before_(sync) { sync = sync && !skip; }
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync() { sync_ = before_; }

   private:
    bool& sync_;
    bool before_;
  };

  Ddp(Probe& model, const Rank& rank);

  /// As in Probe.
  torch::Tensor forward(const torch::Tensor& input_ids, const Inputs& inputs = {});
  torch::Tensor loss(const torch::Tensor& input_ids, const torch::Tensor& labels,
                     const Inputs& inputs = {}, std::optional<double> denominator = {});
  /// Any other forward pass that uses all the trainable parameters.
  torch::Tensor run(const std::function<torch::Tensor()>& forward_pass);

  /// Forward passes under the guard only accumulate, and the next one outside it reduces the sum.
  /// no_sync(false) changes nothing, which suits the last turn of a loop.
  NoSync no_sync(bool skip = true) { return {sync_, skip}; }

  /// Forgets a backward pass that threw, so that another may start.
  void reset();

 private:
  Probe& model_;
  std::shared_ptr<c10d::Reducer> reducer_;
  bool sync_ = true;
};

/// One rank's part of an update. It is given all sequences and picks its own. A step that calls an
/// optimizer takes it as a fourth argument.
class RankStep {
 public:
  template <class Function>
    requires std::invocable<Function&, Probe&, const Sequences&, Rank&> ||
                 std::invocable<Function&, Probe&, const Sequences&, Rank&,
                                torch::optim::Optimizer&>
  RankStep(Function function)
      : type_(typeid(Function).name()), bind_([function](Rank& rank) mutable -> Step {
          if constexpr (std::invocable<Function&, Probe&, const Sequences&, Rank&>) {
            return [&](Probe& model, const Sequences& all) { function(model, all, rank); };
          } else {
            return [&](Probe& model, const Sequences& all, torch::optim::Optimizer& optimizer) {
              function(model, all, rank, optimizer);
            };
          }
        }) {}

  /// For the library's own use.
  Step on(Rank& rank) const { return bind_(rank); }
  const char* type() const { return type_; }

 private:
  const char* type_;
  std::function<Step(Rank&)> bind_;
};

/// Runs the step on every rank, reads each rank's gradient and compares them.
///
/// Each rank is this program started again (under GoogleTest, only the current test), so the code
/// before the call runs there too and must do the same each time. Under torchrun, the processes
/// that it started are the ranks, and each gets the report. Bad input throws std::invalid_argument,
/// and a rank that does not finish throws RankFailure.
Report measure_ddp(const RankStep& step, const Lengths& lengths = default_lengths(),
                   const Ranks& ranks = {}, const Options& options = {},
                   std::source_location place = std::source_location::current());

}  // namespace xray
