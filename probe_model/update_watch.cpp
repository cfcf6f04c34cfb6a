#include "probe_model/update_watch.hpp"

#include <torch/csrc/autograd/engine.h>
#include <torch/torch.h>

#include "probe_model/probe_state.hpp"
#include "probe_model/types.hpp"
#include "token_xray/measure_updates.hpp"
#include "xray/report/reading_causes.hpp"

namespace xray {
namespace detail {
namespace {

/// A real SGD that calls `before` once it has its gradient.
class WatchedSgd : public torch::optim::SGD {
 public:
  WatchedSgd(const std::vector<torch::Tensor>& parameters, double lr,
             std::function<void(const Optimizer&)> before)
      : SGD(parameters, torch::optim::SGDOptions(lr)), before_(std::move(before)) {}

  torch::Tensor step(LossClosure closure = nullptr) override {
    torch::Tensor loss;
    if (closure) {
      const torch::AutoGradMode with_gradients(true);
      loss = closure();
    }
    before_(*this);
    SGD::step();
    return loss;
  }

 private:
  std::function<void(const Optimizer&)> before_;
};

std::optional<double> rate_of(const torch::optim::Optimizer& optimizer,
                              const torch::Tensor& weight) {
  for (const auto& group : optimizer.param_groups()) {
    for (const torch::Tensor& held : group.params()) {
      if (held.is_same(weight)) return group.options().get_lr();
    }
  }
  return std::nullopt;
}

torch::Tensor matrix_like(const std::vector<double>& values, const torch::Tensor& like) {
  return torch::tensor(values, torch::kFloat64).view(like.sizes());
}

}  // namespace

/// The probe's hooks for one run.
class UpdateWatch::Hooks {
 public:
  explicit Hooks(UpdateWatch& watch)
      : probe_(watch.trial_.probe().state()), on_forward_(probe_.on_forward) {
    probe_.on_forward = [this, &watch](const torch::Tensor& ids, const Inputs& inputs) {
      const std::lock_guard lock(watch.mutex_);
      watch.before_forward(ids);
      on_forward_(ids, inputs);
    };
    on_embedding_ = probe_.embedding.register_hook([&watch](const torch::Tensor& gradient) {
      const std::lock_guard lock(watch.mutex_);
      watch.recorder_.saw_backward({.embedding = span_of(as_doubles(gradient))});
      if (watch.embedding_changed()) return;
      torch::autograd::Engine::get_default_engine().queue_callback([&watch] {
        const std::lock_guard at_end(watch.mutex_);
        if (watch.embedding_changed()) watch.recorder_.saw_change_in_backward();
      });
    });
    on_head_ = probe_.head.register_hook([&watch](const torch::Tensor& gradient) {
      const std::lock_guard lock(watch.mutex_);
      watch.recorder_.saw_backward({.head = span_of(as_doubles(gradient))});
    });
  }
  Hooks(const Hooks&) = delete;
  Hooks& operator=(const Hooks&) = delete;

  ~Hooks() {
    probe_.on_forward = on_forward_;
    probe_.embedding.remove_hook(on_embedding_);
    probe_.head.remove_hook(on_head_);
  }

 private:
  ProbeState& probe_;
  decltype(ProbeState::on_forward) on_forward_;
  unsigned on_embedding_;
  unsigned on_head_;
};

UpdateWatch::UpdateWatch(std::string_view operation, Trial& trial, const LoopOptions& updating,
                         const Options& options, bool one_update)
    : trial_(trial),
      lr_(updating.lr.value_or(1)),
      recorder_(trial.batch(), trial.planted(), loss_of(operation, options),
                {updating, options.tolerance, one_update}),
      parameters_(trial.probe().parameters()) {
  require_loop_options(operation, updating);
  for (const torch::Tensor& parameter : parameters_) values_.push_back(parameter.detach().clone());
}

void UpdateWatch::run(const Step& loop) {
  const ProbeState& probe = trial_.probe().state();
  WatchedSgd optimizer({probe.embedding, probe.head}, lr_,
                       [this](const torch::optim::Optimizer& self) { before_step(self); });
  trial_.run([&] {
    const Hooks hooks(*this);
    loop(trial_.probe(), trial_.batch().sequences, optimizer);
    look();
  });
}

Conditions UpdateWatch::conditions() const {
  const ProbeState& probe = trial_.probe().state();
  const torch::Tensor head = as_doubles(probe.head);
  return {trial_.read({}, {}),
          precision_of(probe.embedding.scalar_type()).value_or(Precision::bfloat16),
          probe.head.requires_grad(),
          !std::ranges::equal(span_of(head), recorder_.weights().head())};
}

bool UpdateWatch::embedding_changed() const {
  const torch::Tensor now = as_doubles(trial_.probe().state().embedding);
  return !std::ranges::equal(span_of(now), recorder_.weights().embedding());
}

void UpdateWatch::look() {
  const ProbeState& probe = trial_.probe().state();
  if (!embedding_changed()) return;
  recorder_.saw_change({span_of(as_doubles(probe.embedding)), span_of(as_doubles(probe.head))},
                       conditions());
  // Through data(), so that a graph which has saved a weight stays usable.
  const c10::InferenceMode not_inference(false);
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (parameters_[i].is_same(probe.embedding)) {
      values_[i] = matrix_like(recorder_.weights().embedding(), probe.embedding);
    }
    parameters_[i].data().copy_(values_[i]);
  }
}

void UpdateWatch::before_forward(const torch::Tensor& ids) {
  look();
  if (!torch::GradMode::is_enabled()) return;
  for (size_t i = 0; i < parameters_.size(); ++i) {
    if (!parameters_[i].equal(values_[i].to(parameters_[i]))) {
      recorder_.spoil(reading_cause::weights_changed());
    }
  }
  if (!trial_.probe().state().embedding.requires_grad())
    recorder_.spoil(reading_cause::frozen_embedding());
  const torch::Tensor flat = ids.to(torch::kCPU, torch::kInt64).contiguous();
  recorder_.saw_forward({flat.const_data_ptr<int64_t>(), static_cast<size_t>(flat.numel())});
}

void UpdateWatch::before_step(const torch::optim::Optimizer& optimizer) {
  const std::lock_guard lock(mutex_);
  look();
  const ProbeState& probe = trial_.probe().state();
  const auto rate = rate_of(optimizer, probe.embedding);
  if (!rate) return;
  recorder_.saw_rates({*rate, rate_of(optimizer, probe.head).value_or(*rate)});
  const torch::Tensor head = trial_.head_gradient();
  recorder_.saw_step({span_of(as_doubles(probe.embedding.grad())), span_of(as_doubles(head))},
                     conditions());
}

}  // namespace detail

Update measure_update(const Step& step, const Lengths& lengths, const LoopOptions& updating,
                      const Options& options) {
  constexpr std::string_view kOperation = "measure_update";
  detail::Trial trial(kOperation, detail::layout_of(kOperation, lengths, options), options,
                      detail::shrink_for(updating));
  detail::UpdateWatch watch(kOperation, trial, updating, options, true);
  watch.run(step);
  return watch.update();
}

Epoch measure_epoch(const Step& loop, const Lengths& lengths, const LoopOptions& updating,
                    const Options& options) {
  constexpr std::string_view kOperation = "measure_epoch";
  detail::Trial trial(kOperation, detail::layout_of(kOperation, lengths, options), options,
                      detail::shrink_for(updating));
  detail::UpdateWatch watch(kOperation, trial, updating, options, false);
  watch.run(loop);
  return watch.epoch();
}

}  // namespace xray
