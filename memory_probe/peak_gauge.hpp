// The peak of a stretch of work, on a CPU or an accelerator.
#pragma once

#include <optional>
#include <string_view>

#include "memory_probe/meter.hpp"
#include "token_xray/memory.hpp"

namespace xray::detail {

/// The storage behind the tensors, each counted once, less any that `counted` holds.
int64_t storage_bytes(const std::vector<torch::Tensor>& tensors, const Meter* counted = nullptr);

/// Module::parameters lists a tied parameter under each of its names.
std::vector<torch::Tensor> distinct_parameters(const torch::nn::Module& model);

std::vector<torch::Tensor> gradients_of(const std::vector<torch::Tensor>& parameters);

/// The device of the first parameter. Refuses a model without any, naming `operation`.
torch::Device device_of(std::string_view operation, const torch::nn::Module& model);

/// Refuses a value outside (0, 1].
void require_fraction(std::string_view operation, std::string_view name, double fraction);

class PeakGauge {
 public:
  explicit PeakGauge(torch::Device device);

  /// Forgets the peak and the counts so far.
  void restart();
  /// With the model's own tensors, also those that are older than the gauge. On a CPU, `older` is
  /// added for other tensors of that age.
  int64_t peak_bytes(const torch::nn::Module& model, int64_t older = 0) const;
  int64_t allocations() const;
  /// Nothing on a CPU.
  std::optional<DeviceMemory> device_memory() const;

 private:
  torch::Device device_;
  std::optional<Meter> meter_;
  int64_t allocations_before_ = 0;
  int64_t retries_before_ = 0;
};

}  // namespace xray::detail
