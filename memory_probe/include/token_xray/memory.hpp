// What a training step holds in memory, and a watch on an accelerator's allocator.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <vector>

namespace xray {

/// The state of an accelerator's caching allocator, in bytes.
struct DeviceMemory {
  int64_t allocated = 0;       ///< held by tensors
  int64_t peak_allocated = 0;  ///< since the allocator's peak was last reset
  int64_t reserved = 0;        ///< taken from the device
  int64_t cached = 0;          ///< reserved but not allocated, and so free for reuse
  int64_t fragmented = 0;      ///< the part of the cache that cannot be given back
  int64_t total = 0;           ///< the device's capacity
  int64_t retries = 0;         ///< allocations that had to empty the cache and try again
};

struct MemoryOptions {
  /// Steps that run first, so that the optimizer's state exists, and steps that are measured.
  int warmup = 2;
  int steps = 2;
  /// Whose allocator is read. Default: the device of the model's first parameter.
  std::optional<torch::Device> device{};
};

struct MemoryUse {
  /// The number of values in the model's parameters.
  int64_t parameters = 0;
  int64_t parameter_bytes = 0;
  /// The most that the gradients held at one time.
  int64_t gradient_bytes = 0;
  int64_t optimizer_bytes = 0;
  /// The steady-state peak: all of the above, and the activations and temporaries of a step.
  int64_t peak_bytes = 0;
  double allocations_per_step = 0;
  /// On an accelerator: its state after the last step, with the retries of the measured steps.
  std::optional<DeviceMemory> device;

  double per_parameter(int64_t bytes) const {
    return static_cast<double>(bytes) / static_cast<double>(parameters);
  }
};

/// Calls `step`, which makes one whole update, warmup + steps times, and so trains the model.
/// On a CPU this counts the tensors of the calling thread. On an accelerator it reads the device's
/// statistics and resets their peak. Bad input throws std::invalid_argument.
MemoryUse measure_memory(const torch::nn::Module& model, const torch::optim::Optimizer& optimizer,
                         const std::function<void()>& step, const MemoryOptions& options = {});

/// The same with any number of optimizers, such as one for each parameter.
MemoryUse measure_memory(const torch::nn::Module& model,
                         const std::vector<const torch::optim::Optimizer*>& optimizers,
                         const std::function<void()>& step, const MemoryOptions& options = {});

/// A table of bytes and bytes per parameter.
std::ostream& operator<<(std::ostream& out, const MemoryUse& use);

struct WatchOptions {
  /// The cache is emptied at every step whose number is a multiple of this. 0: never.
  int64_t clear_every = 0;
  /// In (0, 1]: the share of the device that allocated memory may take without a warning.
  double warn_fraction = 0.92;
};

/// For training loops. It warns, through LibTorch's warning handler, when the peak of allocated
/// memory passes the fraction, and again for each further 1% of the device. A large cache is no
/// reason to warn, since the allocator reuses it. On a CPU the watch does nothing.
class MemoryWatch {
 public:
  explicit MemoryWatch(torch::Device device, const WatchOptions& options = {});

  /// Call once per training step. Returns the state before any clearing.
  std::optional<DeviceMemory> step();

 private:
  torch::Device device_;
  WatchOptions options_;
  int64_t steps_ = 0;
  double warned_at_ = 0;
};

}  // namespace xray
