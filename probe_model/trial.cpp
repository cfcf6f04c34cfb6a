#include "probe_model/trial.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/torch.h>

#include "probe_model/autocast.hpp"
#include "probe_model/large_tensors.hpp"
#include "probe_model/probe_state.hpp"
#include "probe_model/recording_optimizer.hpp"
#include "probe_model/types.hpp"
#include "probe_model/versions.hpp"

namespace xray::detail {
namespace {

/// A tensor's values as contiguous float64 on the CPU. An undefined tensor has none.
class Doubles {
 public:
  explicit Doubles(const torch::Tensor& tensor, int64_t start = 0, int64_t columns = INT32_MAX) {
    if (!tensor.defined()) return;
    values_ = tensor.detach()
                  .to_dense()
                  .slice(1, start, start + columns)
                  .to(torch::kCPU, torch::kFloat64)
                  .contiguous();
  }

  operator std::span<const double>() const {
    if (!values_.defined()) return {};
    return {values_.const_data_ptr<double>(), static_cast<size_t>(values_.numel())};
  }

 private:
  torch::Tensor values_;
};

ProbeWeights planted_for(std::string_view operation, const Batch& batch, const Options& options,
                         const std::optional<LoopOptions>& updating) {
  require_options(operation, options);
  ProbeSettings settings = probe_settings_of(operation, options);
  if (updating) settings.shrink = shrink_for(*updating);
  return make_probe_weights(batch, settings);
}

std::optional<double> rate_of(const torch::optim::Optimizer& optimizer,
                              const torch::Tensor& parameter) {
  for (const auto& group : optimizer.param_groups()) {
    for (const torch::Tensor& held : group.params()) {
      if (held.is_same(parameter)) return group.options().get_lr();
    }
  }
  return std::nullopt;
}

}  // namespace

Trial::Trial(std::string_view operation, Layout layout, const Options& options,
             const std::optional<LoopOptions>& updating)
    : batch_(make_batch(std::move(layout))),
      planted_(planted_for(operation, batch_, options, updating)),
      probe_(isolated_probe(planted_, {dtype_of(options), options.autocast, options.device})),
      recorder_(batch_, planted_, loss_of(operation, options), options.tolerance, updating),
      updating_(updating.has_value()),
      coarsest_(probe_settings_of(operation, options).computed),
      parameters_(probe_->parameters()) {
  ProbeState& inside = probe_->state();
  for (size_t i = 0; i < parameters_.size(); ++i) {
    planted_values_.push_back(parameters_[i].detach().clone());
    if (parameters_[i].is_same(inside.embedding)) embedding_ = i;
    if (parameters_[i].is_same(inside.head)) head_ = i;
  }
  inside.shortcut = !batch_.unique_ids;
  inside.on_forward = [this](const torch::Tensor& ids, const Inputs&) { on_forward(ids); };
  optimizer_ = std::make_unique<RecordingOptimizer>(
      std::vector{inside.embedding, inside.head}, [this] { on_step(); },
      updating ? std::optional(updating->lr.value_or(1)) : std::nullopt);
}

Trial::~Trial() { probe_->state().on_forward = nullptr; }

void Trial::run_step(const Step& step) {
  run([&] { step(*probe_, batch_.sequences, *optimizer_); });
  end(step.takes_optimizer());
}

void Trial::run(const std::function<void()>& body) {
  // This turns gradients on, too.
  const c10::InferenceMode not_inference(false);
  const BackwardTypes types(coarsest_);
  std::optional<AllocatorTap> tap;
  if (batch_.layout.slots.size() * batch_.vocab * sizeof(double) >= kLargeTensor) {
    tap.emplace(recycle_large_tensors());
  }
  const torch::Tensor& embedding = parameters_[embedding_];
  const torch::Tensor& head = parameters_[head_];
  const unsigned on_embedding =
      embedding.register_hook([this](const torch::Tensor& added) { on_gradient(added, true); });
  const unsigned on_head =
      head.register_hook([this](const torch::Tensor& added) { on_gradient(added, false); });
  const auto unhook = c10::make_scope_exit([&] {
    embedding.remove_hook(on_embedding);
    head.remove_hook(on_head);
  });
  body();
}

void Trial::end(bool was_given_optimizer) {
  const InstrumentAtWork at_work;
  report_sample(&TrialRecorder::gradient_seen);
  undo_update();
  recorder_.end({Doubles(parameters_[embedding_].grad()), Doubles(parameters_[head_].grad())},
                condition(), was_given_optimizer);
}

Reading Trial::read(const torch::Tensor& embedding, const torch::Tensor& head) const {
  return recorder_.read({Doubles(embedding), Doubles(head)}, condition());
}

Reading Trial::read_now() const {
  return read(parameters_[embedding_].grad(), parameters_[head_].grad());
}

ProbeCondition Trial::condition() const {
  ProbeCondition now{
      .stored = precision_of(parameters_[head_].scalar_type()).value_or(Precision::bfloat16),
      .coarsest = coarsest_,
      .embedding_trainable = parameters_[embedding_].requires_grad(),
      .head_trainable = parameters_[head_].requires_grad(),
      .versions = {{"libtorch", libtorch_version()}}};
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (is_as_planted(i)) continue;
    now.as_planted = false;
    now.head_as_planted &= i != head_;
  }
  return now;
}

/// The embedding, the final norm and the head are exact in every type, so a cast keeps them.
bool Trial::is_as_planted(size_t parameter) const {
  return parameters_[parameter].equal(planted_values_[parameter].to(parameters_[parameter]));
}

void Trial::report_sample(void (TrialRecorder::*event)(const Matrices&)) {
  constexpr int kColumns = TrialRecorder::kSampleColumns;
  (recorder_.*
   event)({Doubles(parameters_[embedding_].grad(), recorder_.embedding_sample_start(), kColumns),
           Doubles(parameters_[head_].grad(), recorder_.head_sample_start(), kColumns)});
}

void Trial::on_forward(const torch::Tensor& input_ids) {
  const std::lock_guard lock(mutex_);
  const InstrumentAtWork at_work;
  undo_update();
  if (!torch::GradMode::is_enabled()) return;
  const auto autocast = Autocast::current(input_ids.device().type());
  if (autocast && probe_->head_weight().scalar_type() != torch::kFloat64) {
    coarsest_ = std::max(coarsest_, precision_of(*autocast).value_or(coarsest_));
  }
  if (updating_) recorder_.check_probe(condition());
  const torch::Tensor ids = input_ids.to(torch::kCPU, torch::kInt64).contiguous();
  recorder_.forward({ids.const_data_ptr<int64_t>(), static_cast<size_t>(ids.numel())});
}

void Trial::on_gradient(const torch::Tensor& gradient, bool of_embedding) {
  const std::lock_guard lock(mutex_);
  const InstrumentAtWork at_work;
  if (updating_) {
    const Doubles added(gradient);
    recorder_.pass_gradient(of_embedding ? Matrices{.embedding = added} : Matrices{.head = added});
  }
  const int pass = torch::autograd::get_current_graph_task_id();
  if (std::exchange(backward_pass_, pass) == pass) return;
  report_sample(&TrialRecorder::begin_backward);
  const bool unchanged = updating_ && is_as_planted(embedding_);
  torch::autograd::Engine::get_default_engine().queue_callback([this, unchanged] {
    const std::lock_guard at_end(mutex_);
    const InstrumentAtWork still_at_work;
    report_sample(&TrialRecorder::end_backward);
    if (unchanged && !is_as_planted(embedding_)) recorder_.changed_in_backward();
  });
}

void Trial::on_step() {
  const std::lock_guard lock(mutex_);
  undo_update();
  report_sample(&TrialRecorder::gradient_seen);
  const Doubles embedding(parameters_[embedding_].grad());
  const Doubles head(parameters_[head_].grad());
  const auto step_of = [&](size_t i, const Doubles& gradient) -> std::optional<ParameterStep> {
    const auto rate = rate_of(*optimizer_, parameters_[i]);
    return rate ? std::optional(ParameterStep{gradient, rate}) : std::nullopt;
  };
  recorder_.step(step_of(embedding_, embedding), step_of(head_, head), condition());
}

void Trial::undo_update() {
  if (!updating_ || is_as_planted(embedding_)) return;
  const torch::Tensor& embedding = parameters_[embedding_];
  recorder_.weights_moved({Doubles(embedding), Doubles(parameters_[head_])}, condition());
  const c10::InferenceMode not_inference(false);
  planted_values_[embedding_] =
      torch::tensor(recorder_.planted_embedding(), torch::kFloat64).view(embedding.sizes());
  // Writing through data() keeps a graph usable that has saved a parameter.
  for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].data().copy_(planted_values_[i]);
}

}  // namespace xray::detail
