#include "probe_model/leaks/zero_weights.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/torch.h>

#include "xray/leaks/leak_batch.hpp"

namespace xray::detail {

ZeroWeights::ZeroWeights(const torch::nn::Module& module) : parameters_(module.parameters()) {
  for (const auto& parameter : module.named_parameters()) {
    const std::string& name = parameter.key();
    const bool is_bias = name == "bias" || name.ends_with(".bias");
    if (is_bias || !parameter->defined() || !parameter->requires_grad()) continue;
    const torch::Tensor is_zero = parameter.value() == 0;
    if (is_zero.any().item<bool>()) weights_.push_back({name, parameter.value(), is_zero});
  }
}

std::vector<std::string> ZeroWeights::keep_those_that_train() {
  std::vector<std::string> names;
  for (auto& [name, values, is_zero] : weights_) {
    // A weight that is all zeros may get its first gradient only once another has moved.
    if (!is_zero.all().item<bool>()) {
      const torch::Tensor& gradient = values.grad();
      const torch::Tensor moved = values != 0;
      is_zero = is_zero & (gradient.defined() ? moved | (gradient.to_dense() != 0) : moved);
    }
    if (is_zero.any().item<bool>()) names.push_back(name);
  }
  return names;
}

void ZeroWeights::while_filled(uint64_t seed, const std::function<void()>& body) const {
  // The step works on copies, and the originals are put back.
  struct Original {
    torch::Tensor parameter, values, gradient;
  };
  std::vector<Original> originals;
  const auto restore = c10::make_scope_exit([&] {
    // In reverse, since a tied weight is listed twice.
    for (auto original = originals.rbegin(); original != originals.rend(); ++original) {
      original->parameter.set_data(original->values);
      original->parameter.mutable_grad() = original->gradient;
    }
  });
  {
    const c10::InferenceMode no_inference(false);
    const torch::NoGradGuard no_grad;
    for (const torch::Tensor& parameter : parameters_) {
      if (!parameter.defined()) continue;
      originals.push_back({parameter, parameter.variable_data(), parameter.grad()});
      parameter.set_data(parameter.clone());
      parameter.mutable_grad().reset();
    }
    const at::Generator random = at::detail::createCPUGenerator(seed);
    for (const auto& [name, values, is_zero] : weights_) {
      const torch::Tensor filling = torch::randn(values.sizes(), random) * kFillingDeviation;
      values.copy_(torch::where(is_zero, filling.to(values.options()), values));
    }
  }
  body();
}

}  // namespace xray::detail
