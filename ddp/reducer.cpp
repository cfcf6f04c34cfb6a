// The only user of c10d::Reducer, which is internal to LibTorch and changes between its releases.
#include <torch/csrc/distributed/c10d/reducer.hpp>

#include "token_xray/ddp.hpp"

namespace xray {
namespace {

std::shared_ptr<c10d::Reducer> make_reducer(Probe& model, c10d::ProcessGroup& group) {
  std::vector<torch::Tensor> parameters;
  std::unordered_map<size_t, std::string> names;
  for (const auto& parameter : model.named_parameters()) {
    if (!parameter.value().requires_grad()) continue;
    names[parameters.size()] = parameter.key();
    parameters.push_back(parameter.value());
  }
  auto buckets = std::get<0>(c10d::compute_bucket_assignment_by_size(
      parameters, {c10d::kDefaultFirstBucketBytes, c10d::kDefaultBucketBytesCap}));
  // Gradients come in the reverse order of the parameters.
  std::ranges::reverse(buckets);
  return std::make_shared<c10d::Reducer>(
      parameters, buckets, c10::intrusive_ptr<c10d::ProcessGroup>::reclaim_copy(&group),
      std::vector<bool>(parameters.size()), c10d::kDefaultBucketBytesCap,
      /*find_unused_parameters=*/false, /*gradient_as_bucket_view=*/false, names,
      c10d::kDefaultFirstBucketBytes, /*skip_all_reduce_unused_params=*/false,
      /*use_python_reducer=*/false, /*bucket_bytes_cap_list=*/std::vector<int64_t>());
}

}  // namespace

Ddp::Ddp(Probe& model, const Rank& rank)
    : model_(model), reducer_(make_reducer(model, rank.group())) {}

torch::Tensor Ddp::forward(const torch::Tensor& input_ids, const Inputs& inputs) {
  return run([&] { return model_.forward(input_ids, inputs); });
}

torch::Tensor Ddp::loss(const torch::Tensor& input_ids, const torch::Tensor& labels,
                        const Inputs& inputs, std::optional<double> denominator) {
  return run([&] { return model_.loss(input_ids, labels, inputs, denominator); });
}

torch::Tensor Ddp::run(const std::function<torch::Tensor()>& forward_pass) {
  if (!torch::GradMode::is_enabled()) return forward_pass();
  if (sync_) reducer_->prepare_for_forward();
  reducer_->rebuild_buckets();
  torch::Tensor output = forward_pass();
  if (sync_) reducer_->prepare_for_backward({});
  return output;
}

void Ddp::reset() { reducer_->reset_state(); }

}  // namespace xray
