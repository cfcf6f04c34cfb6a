#include "token_xray/batchers.hpp"

#include <torch/types.h>

#include <cmath>
#include <numeric>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "memory_probe/peak_tracker.hpp"
#include "memory_probe/recovery.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray {
namespace {

using detail::require;
using Plan = std::vector<MicroBatch>;

void require_records(std::string_view operation, const std::vector<int64_t>& lengths) {
  for (size_t i = 0; i < lengths.size(); ++i) {
    require(lengths[i] >= 1, operation, ": every length must be at least 1, but lengths[", i,
            "] is ", lengths[i], ".");
  }
}

MicroBatch all_records(size_t count) {
  MicroBatch records(count);
  std::iota(records.begin(), records.end(), 0);
  return records;
}

/// Appends the records to the plan, `size` at a time.
void cut(const MicroBatch& records, int64_t size, Plan& plan) {
  for (auto first = records.begin(); first != records.end();) {
    const auto last = first + std::clamp<int64_t>(size, 1, records.end() - first);
    plan.emplace_back(first, last);
    first = last;
  }
}

int64_t most_rows(const Plan& plan) {
  size_t rows = 0;
  for (const MicroBatch& records : plan) rows = std::max(rows, records.size());
  return static_cast<int64_t>(rows);
}

/// Computes one update's gradient, alone or as one of several ranks.
class Update {
 public:
  Update(std::string_view operation, torch::nn::Module& model, const std::vector<int64_t>& lengths,
         const SummedLoss& loss, const UpdateOptions& options)
      : operation_(operation),
        model_(model),
        device_(detail::device_of(operation, model)),
        loss_(loss),
        group_(options.group) {
    require_records(operation, lengths);
    const int64_t tokens = std::reduce(lengths.begin(), lengths.end());
    const int64_t own = options.targets.value_or(tokens - std::ssize(lengths));
    require(own >= 0 && own <= tokens, operation, ": the records hold ", tokens,
            " tokens, and so cannot hold ", own, " targets. Count only this rank's.");
    targets_ = sum_over_ranks(torch::tensor({own})).item<double>();
    require(targets_ > 0, operation, ": the update has no targets, and so no token mean.");
  }

  /// Runs plan(), and again after each shrink() that returns true. Returns the mean loss.
  double run(const std::function<Plan()>& plan, const std::function<bool()>& shrink) {
    std::optional<std::string> failure;
    do {
      failure = detail::out_of_memory_in([&] { attempt(plan()); });
    } while (failure && shrink());

    const bool some_gave_up = sum_over_ranks(torch::tensor({int64_t{!!failure}})).is_nonzero();
    if (some_gave_up) model_.zero_grad();
    TORCH_CHECK_WITH(OutOfMemoryError, !some_gave_up, operation_, ": ",
                     failure ? "this process" : "another rank",
                     " ran out of memory with one sequence per micro-batch, so no update was made. "
                     "Shorten the longest sequences, or free memory. ",
                     failure.value_or(""));
    if (group_ != nullptr) sum_gradients();
    return sum_over_ranks(torch::tensor({mean_}, torch::kFloat64)).item<double>();
  }

 private:
  void attempt(const Plan& plan) {
    model_.zero_grad();
    // Reading each loss at once would make an accelerator wait for every micro-batch.
    std::vector<torch::Tensor> sums;
    for (const MicroBatch& records : plan) {
      const torch::Tensor sum = loss_(records);
      require(sum.defined() && sum.numel() == 1, operation_,
              ": the loss must be one number, the sum over the micro-batch's targets.");
      (sum / targets_).backward();
      sums.push_back(sum.detach());
    }
    mean_ = 0;
    for (const torch::Tensor& sum : sums) mean_ += sum.item<double>() / targets_;
  }

  torch::Tensor sum_over_ranks(const torch::Tensor& values) {
    if (group_ == nullptr) return values;
    std::vector<torch::Tensor> tensors{values.to(device_)};
    group_->allreduce(tensors)->wait();
    return tensors[0].cpu();
  }

  /// Sums over the ranks, in place. A parameter that no rank used keeps no gradient, so that
  /// optimizers skip it.
  void sum_gradients() {
    const std::vector<torch::Tensor> parameters = detail::distinct_parameters(model_);
    std::vector<int64_t> used;
    used.reserve(parameters.size());
    for (const torch::Tensor& parameter : parameters) used.push_back(parameter.grad().defined());
    const torch::Tensor users = sum_over_ranks(torch::tensor(used));
    std::vector<c10::intrusive_ptr<c10d::Work>> pending;
    for (size_t i = 0; i < parameters.size(); ++i) {
      if (users.data_ptr<int64_t>()[i] == 0) continue;
      torch::Tensor& gradient = parameters[i].mutable_grad();
      gradient = gradient.defined() ? gradient.to_dense() : torch::zeros_like(parameters[i]);
      std::vector<torch::Tensor> tensors{gradient};
      pending.push_back(group_->allreduce(tensors));
    }
    for (const auto& work : pending) work->wait();
  }

  std::string_view operation_;
  torch::nn::Module& model_;
  torch::Device device_;
  const SummedLoss& loss_;
  c10d::ProcessGroup* group_;
  double targets_ = 0;
  double mean_ = 0;
};

/// Sets the smallest divisor for which whole / divisor < failed. False if one row has failed.
bool next_divisor(int64_t whole, int64_t failed, int64_t& divisor) {
  if (failed <= 1) return false;
  divisor = whole / failed + 1;
  return true;
}

}  // namespace

AdaptiveBatcher::AdaptiveBatcher(int64_t size) : first_size_(size) {
  require(size >= 1, "AdaptiveBatcher: the size must be at least 1 sequence, but is ", size, ".");
}

double AdaptiveBatcher::backward(torch::nn::Module& model, const std::vector<int64_t>& lengths,
                                 const SummedLoss& loss, const UpdateOptions& options) {
  const auto plan = [&] {
    Plan micro_batches;
    cut(all_records(lengths.size()), size(), micro_batches);
    return micro_batches;
  };
  const auto shrink = [&] { return next_divisor(first_size_, most_rows(plan()), divisor_); };
  return Update("AdaptiveBatcher", model, lengths, loss, options).run(plan, shrink);
}

PredictiveBatcher::PredictiveBatcher(CostModel cost, double budget_bytes,
                                     const PackingOptions& options)
    : cost_(std::move(cost)), limit_(budget_bytes * options.safety), packing_(options.packing) {
  detail::require_fraction("PredictiveBatcher", "safety", options.safety);
  require(std::isfinite(budget_bytes) && budget_bytes > 0,
          "PredictiveBatcher: the budget must be a positive number of bytes, but is ", budget_bytes,
          ".");
}

std::vector<MicroBatch> PredictiveBatcher::pack(const std::vector<int64_t>& lengths) const {
  require_records("PredictiveBatcher", lengths);
  const auto fits = [&](size_t rows, int64_t length) {
    return cost_.peak_bytes({static_cast<int64_t>(rows), length}) <= limit_;
  };
  const auto length_of = [&](int record) { return lengths[record]; };
  MicroBatch records;
  MicroBatch over;
  for (const int record : all_records(lengths.size())) {
    (fits(1, lengths[record]) ? records : over).push_back(record);
  }

  Plan plan;
  if (!over.empty()) {
    const int worst = std::ranges::max(over, {}, length_of);
    TORCH_WARN("PredictiveBatcher: over budget, and so alone in a micro-batch: ", over.size(),
               " of ", lengths.size(), " records. The longest, record ", worst, " with ",
               lengths[worst], " tokens, is predicted to need ",
               detail::byte_text(cost_.peak_bytes({1, lengths[worst]})), " of ",
               detail::byte_text(limit_), ".");
    cut(over, 1, plan);
  }
  if (records.empty()) return plan;

  const int64_t longest = length_of(std::ranges::max(records, {}, length_of));
  const bool greedy = packing_ == Packing::greedy;
  if (greedy) std::ranges::stable_sort(records, std::greater(), length_of);
  plan.emplace_back();
  for (const int record : records) {
    const MicroBatch& open = plan.back();
    if (!open.empty() && !fits(open.size() + 1, greedy ? lengths[open.front()] : longest)) {
      plan.emplace_back();
    }
    plan.back().push_back(record);
  }
  return plan;
}

double PredictiveBatcher::backward(torch::nn::Module& model, const std::vector<int64_t>& lengths,
                                   const SummedLoss& loss, const UpdateOptions& options) const {
  const Plan packed = pack(lengths);
  int64_t divisor = 1;
  const auto plan = [&] {
    Plan micro_batches;
    for (const MicroBatch& records : packed) {
      cut(records, std::ssize(records) / divisor, micro_batches);
    }
    return micro_batches;
  };
  // Every divisor that changes the largest micro-batch's size is tried, down to one row.
  const auto shrink = [&] { return next_divisor(most_rows(packed), most_rows(plan()), divisor); };
  const double mean = Update("PredictiveBatcher", model, lengths, loss, options).run(plan, shrink);
  if (divisor > 1) {
    TORCH_WARN(
        "PredictiveBatcher: memory ran out under the budget, and the update was replayed "
        "with each micro-batch divided by ",
        divisor, ". Lower the budget or the safety fraction.");
  }
  return mean;
}

}  // namespace xray
