#include "probe_model/leaks/leak_trial.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/torch.h>

#include "probe_model/versions.hpp"

namespace xray::detail {
namespace {

/// Set while this thread runs a gated pass.
thread_local std::vector<Arrival>* arrivals = nullptr;

std::vector<double> norms_of(const torch::Tensor& gradient) {
  const torch::Tensor norms =
      gradient.detach().to(torch::kCPU, torch::kFloat64).norm(2, -1).contiguous();
  return {norms.const_data_ptr<double>(), norms.const_data_ptr<double>() + norms.numel()};
}

}  // namespace

std::vector<int64_t> integers_of(const torch::Tensor& tensor) {
  const torch::Tensor values = tensor.to(torch::kCPU, torch::kInt64).contiguous();
  return {values.const_data_ptr<int64_t>(), values.const_data_ptr<int64_t>() + values.numel()};
}

LeakTrial::LeakTrial(std::string_view operation, const Lengths& lengths, const LeakOptions& options,
                     int64_t fixed_vocab)
    : recorder_(operation, {lengths.values(), options.documents_attend, options.attending_groups,
                            options.token_map, options.adds_bos, options.ends_with_eos,
                            options.bos_id, options.eos_id, fixed_vocab}) {}

void LeakTrial::run(const std::function<void(const Sequences&)>& step) {
  const c10::InferenceMode no_inference(false);
  const torch::AutoGradMode gradients(true);
  step(recorder_.batch().sequences());
}

LeakReport LeakTrial::report() const {
  return recorder_.finish({{"libtorch", libtorch_version()}});
}

void LeakTrial::on_embedded(const torch::Tensor& ids, const torch::Tensor& table,
                            const torch::Tensor& embedded, Marks marks) {
  if (!torch::GradMode::is_enabled() || ids.dim() == 0 || ids.numel() == 0) return;
  const std::lock_guard lock(mutex_);
  const int forward = recorder_.embedded(integers_of(ids), static_cast<int>(ids.size(-1)));
  recorder_.mark(forward, std::move(marks));
  last_[std::this_thread::get_id()] = {forward, ids.sizes().vec()};

  if (!embedded.requires_grad()) {
    anchors_.push_back(embedded.requires_grad_());
  } else if (anchors_.empty() || !anchors_.back().is_same(table)) {
    anchors_.push_back(table);
  }
  embedded.register_hook([forward](const torch::Tensor& gradient) {
    if (arrivals != nullptr && gradient.defined()) {
      arrivals->push_back({forward, norms_of(gradient)});
    }
  });
}

void LeakTrial::on_hidden(const torch::Tensor& hidden) {
  if (!torch::GradMode::is_enabled() || !hidden.requires_grad() || hidden.numel() == 0) return;
  const std::lock_guard lock(mutex_);
  const Lookup& lookup = last_[std::this_thread::get_id()];
  // Either side may be flattened; the recorder compares the number of places.
  const auto places = hidden.sizes().slice(0, hidden.dim() - 1);
  const bool lines_up = places.size() != lookup.shape.size() || places == lookup.shape;
  // Keep a copy, since the step may go on to change the tensor in place.
  sources_.push_back(hidden.clone());
  hidden.register_hook([trial = weak_from_this(), forward = lines_up ? lookup.forward : kNobody,
                        source = sources_.size() - 1](const torch::Tensor& signal) {
    const auto self = trial.lock();
    if (self && arrivals == nullptr && signal.defined()) self->search(forward, source, signal);
  });
}

void LeakTrial::search(int forward, size_t source, const torch::Tensor& signal) {
  const std::lock_guard lock(mutex_);
  const torch::Tensor wide = signal.detach().to(torch::kCPU, torch::kFloat64);
  std::vector<int64_t> shape = signal.sizes().vec();
  shape.back() = 1;
  recorder_.backward(forward, norms_of(wide), [&](const std::vector<double>& gate) {
    const torch::Tensor gated = wide * torch::tensor(gate, torch::kFloat64).view(shape);
    std::vector<Arrival> arrived;
    arrivals = &arrived;
    const auto done = c10::make_scope_exit([] { arrivals = nullptr; });
    torch::autograd::grad({sources_[source]}, anchors_, {gated.to(signal.options())},
                          /*retain_graph=*/true, /*create_graph=*/false, /*allow_unused=*/true);
    return arrived;
  });
}

}  // namespace xray::detail
