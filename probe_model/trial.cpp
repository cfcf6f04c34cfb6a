#include "probe_model/trial.hpp"

#include <torch/torch.h>

#include <mutex>

#include "probe_model/autocast.hpp"
#include "probe_model/large_tensors.hpp"
#include "probe_model/probe_state.hpp"
#include "probe_model/recording_optimizer.hpp"
#include "probe_model/types.hpp"
#include "probe_model/versions.hpp"
#include "xray/report/reading_causes.hpp"
#include "xray/support/require.hpp"
#include "xray/tracing/sequence_finder.hpp"

namespace xray::detail {
namespace {

torch::Dtype dtype_of(const Options& options) {
  return options.dtype.value_or(options.autocast ? torch::kFloat32 : torch::kFloat64);
}

}  // namespace

torch::Tensor as_doubles(const torch::Tensor& tensor) {
  if (!tensor.defined()) return tensor;
  return tensor.detach().to_dense().to(torch::kCPU, torch::kFloat64).contiguous();
}

std::span<const double> span_of(const torch::Tensor& doubles) {
  if (!doubles.defined()) return {};
  return {static_cast<const double*>(doubles.const_data_ptr()),
          static_cast<size_t>(doubles.numel())};
}

Layout layout_of(std::string_view operation, const Lengths& lengths, const Options& options) {
  return make_layout(operation, lengths.values(),
                     {options.prompts, options.adds_bos, options.adds_eos, options.ends_with_eos,
                      options.bos_id, options.eos_id, options.boundary_targets, options.seed});
}

ProbeSettings probe_settings_of(std::string_view operation, const Options& options) {
  const torch::Dtype dtype = dtype_of(options);
  const auto stored = precision_of(dtype);
  require(stored.has_value(), operation,
          ": dtype must be float64, float32, float16 or bfloat16, but is ", dtype, ".");
  if (!options.autocast) return {*stored, *stored};
  const auto computed = precision_of(*options.autocast);
  require(computed && is_half(*computed), operation,
          ": autocast must be bfloat16 or float16, but is ", *options.autocast, ".");
  require(dtype != torch::kFloat64, operation,
          ": autocast leaves float64 untouched. Use it with dtype float32.");
  return {*stored, *computed};
}

TokenLoss loss_of(std::string_view operation, const Options& options) {
  TokenLoss loss{options.temperature, options.soft_cap, options.label_smoothing, options.z_loss};
  require_loss(operation, loss);
  return loss;
}

struct Trial::State {
  Batch batch;
  SequenceFinder finder{batch};
  TokenLoss loss;
  ProbeWeights planted;
  Precision coarsest = Precision::float64;
  std::optional<double> tolerance;

  std::shared_ptr<Probe> probe;
  std::vector<torch::Tensor> as_planted;
  std::unique_ptr<RecordingOptimizer> optimizer;
  std::vector<Reading> updates;

  std::mutex forward_mutex;
  std::vector<std::vector<int>> passes;
  std::vector<int> pass_positions;

  void note_forward(const torch::Tensor& input_ids) {
    if (!torch::GradMode::is_enabled()) return;
    const torch::Tensor ids = input_ids.to(torch::kCPU, torch::kInt64).contiguous();
    const std::lock_guard lock(forward_mutex);
    passes.push_back(finder.find(
        {static_cast<const int64_t*>(ids.const_data_ptr()), static_cast<size_t>(ids.numel())}));
    pass_positions.push_back(ids.numel());
    const auto autocast = Autocast::current(input_ids.device().type());
    if (autocast && probe->head_weight().scalar_type() != torch::kFloat64) {
      coarsest = std::max(coarsest, precision_of(*autocast).value_or(coarsest));
    }
  }

  /// The embedding, the final norm and the head are exact in every type, so a cast keeps them.
  bool is_as_planted() const {
    const std::vector<torch::Tensor> now = probe->parameters();
    for (size_t i = 0; i < as_planted.size(); ++i) {
      if (!now[i].equal(as_planted[i].to(now[i]))) return false;
    }
    return true;
  }
};

Trial::Trial(std::string_view operation, Layout layout, const Options& options,
             std::optional<double> shrink) {
  ProbeSettings probe_settings = probe_settings_of(operation, options);
  probe_settings.shrink = shrink;
  const TokenLoss loss = loss_of(operation, options);
  require(!options.tolerance || (*options.tolerance >= 0 && std::isfinite(*options.tolerance)),
          operation, ": the tolerance must be finite and at least 0, but is ",
          options.tolerance.value_or(0), ".");
  require(options.device.is_cpu() || at::getAccelerator() == options.device.type(), operation,
          ": this LibTorch has no device ", options.device, ".");

  state_.reset(new State{.batch = make_batch(std::move(layout)), .loss = loss});
  State& state = *state_;
  state.planted = make_probe_weights(state.batch, probe_settings);
  state.coarsest = std::max(probe_settings.stored, probe_settings.computed);
  state.tolerance = options.tolerance;
  state.probe =
      isolated_probe(state.planted, {dtype_of(options), options.autocast, options.device});
  for (const torch::Tensor& parameter : state.probe->parameters()) {
    state.as_planted.push_back(parameter.detach().clone());
  }
  ProbeState& inside = state.probe->state();
  inside.shortcut = !state.batch.unique_ids;
  inside.on_forward = [&state](const torch::Tensor& ids, const Inputs&) {
    state.note_forward(ids);
  };
  state.optimizer = std::make_unique<RecordingOptimizer>(std::vector{inside.embedding, inside.head},
                                                         [this, &state] {
                                                           state.updates.push_back(read_now());
                                                           state.passes.clear();
                                                           state.pass_positions.clear();
                                                         });
}

Trial::~Trial() { state_->probe->state().on_forward = nullptr; }

const Batch& Trial::batch() const { return state_->batch; }
const ProbeWeights& Trial::planted() const { return state_->planted; }
Probe& Trial::probe() { return *state_->probe; }
torch::optim::Optimizer& Trial::optimizer() { return *state_->optimizer; }
const std::vector<Reading>& Trial::updates() const { return state_->updates; }

void Trial::run(const std::function<void()>& body) {
  // This turns gradients on, too.
  const c10::InferenceMode not_inference(false);
  const BackwardTypes types(state_->coarsest);
  const Batch& batch = state_->batch;
  std::optional<AllocatorTap> tap;
  if (batch.layout.slots.size() * batch.vocab * sizeof(double) >= kLargeTensor) {
    tap.emplace(recycle_large_tensors());
  }
  body();
}

Reading Trial::read(const torch::Tensor& embedding, const torch::Tensor& head) const {
  const State& state = *state_;
  const torch::Tensor embedding_values = as_doubles(embedding);
  const torch::Tensor head_values = as_doubles(head);
  const Precision stored =
      precision_of(state.probe->head_weight().scalar_type()).value_or(Precision::bfloat16);
  Reading reading = read_gradients(
      state.batch, state.planted, state.loss,
      {span_of(embedding_values), span_of(head_values), stored, state.coarsest, state.tolerance});
  if (state.finder.complete() && !state.passes.empty()) {
    reading.split = {state.passes};
    reading.pass_positions = state.pass_positions;
  }
  reading.versions["libtorch"] = libtorch_version();
  return reading;
}

torch::Tensor Trial::head_gradient() const {
  const torch::Tensor head = state_->probe->head_weight();
  if (!head.requires_grad()) return {};
  return head.grad().defined() ? head.grad() : torch::zeros_like(head);
}

Reading Trial::read_now() const {
  const ProbeState& inside = state_->probe->state();
  Reading reading = read(inside.embedding.grad(), head_gradient());
  if (!state_->is_as_planted()) return without_reading(reading, reading_cause::weights_changed());
  if (!inside.embedding.requires_grad())
    return without_reading(reading, reading_cause::frozen_embedding());
  if (!inside.head.requires_grad()) reading.blind_spots.emplace_back("the frozen head's gradient");
  return reading;
}

Reading Trial::result(bool had_optimizer) const {
  const std::vector<Reading>& all = state_->updates;
  if (!all.empty()) {
    // An optimizer of the step's own may have run after the watched one.
    if (!state_->is_as_planted()) return without_reading(all[0], reading_cause::weights_changed());
    return as_one_update(all);
  }
  Reading reading = read_now();
  if (had_optimizer && !reading.no_reading) {
    reading.findings.push_back(reading_cause::gradient_never_applied());
  }
  return reading;
}

}  // namespace xray::detail
