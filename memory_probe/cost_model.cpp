#include "token_xray/cost_model.hpp"

#include <torch/types.h>

#include <cmath>
#include <numeric>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "memory_probe/peak_tracker.hpp"
#include "memory_probe/recovery.hpp"
#include "xray/support/require.hpp"

namespace xray {
namespace {

using detail::require;

/// Past this ratio of singular values, a byte's difference in a peak can move a coefficient.
constexpr double kMaxCondition = 1e7;
constexpr double kTrustedError = 0.1;

void require_shape(std::string_view operation, BatchShape shape) {
  require(shape.rows >= 1 && shape.length >= 1, operation,
          ": a shape needs at least 1 row and 1 token, but one is ", shape.rows, " x ",
          shape.length, ".");
}

size_t term_count(std::string_view operation, const CostTerms& terms) {
  const size_t count = terms ? terms(1, 1).size() : 0;
  require(count > 0, operation, ": a cost needs at least one term.");
  return count;
}

std::vector<double> terms_at(const CostTerms& terms, BatchShape shape, size_t count) {
  std::vector<double> values =
      terms(static_cast<double>(shape.rows), static_cast<double>(shape.length));
  require(values.size() == count &&
              std::ranges::all_of(values, [](double v) { return std::isfinite(v) && v >= 0; }),
          "CostModel: every shape must give ", count, " finite terms that are not negative, but ",
          shape.rows, " x ", shape.length, " does not.");
  return values;
}

/// Has a row for each shape and a column for each term. Refuses shapes that cannot determine every
/// coefficient.
torch::Tensor design_matrix(std::string_view operation, const std::vector<BatchShape>& shapes,
                            const CostTerms& terms) {
  const size_t count = term_count(operation, terms);
  require(shapes.size() >= count, operation, ": a cost of ", count, " terms needs at least ", count,
          " measured peaks, but there are ", shapes.size(), ". Measure more shapes.");
  std::vector<torch::Tensor> rows;
  for (const BatchShape shape : shapes) {
    require_shape(operation, shape);
    rows.push_back(torch::tensor(terms_at(terms, shape, count), torch::kFloat64));
  }
  const torch::Tensor design = torch::stack(rows);
  const torch::Tensor singular =
      torch::linalg_svdvals(design / design.norm(2, 0).clamp_min(1e-300));
  require(singular[-1].item<double>() * kMaxCondition > singular[0].item<double>(), operation,
          ": the shapes are degenerate: they cannot tell the ", count,
          " terms apart. Vary the rows and the length separately.");
  return design;
}

/// Solves design · x = 1. A term whose coefficient comes out negative is dropped, since it would
/// make long enough sequences look free.
std::vector<double> solve(const torch::Tensor& design) {
  const torch::Tensor norms = design.norm(2, 0);
  const torch::Tensor ones = torch::ones({design.size(0), 1}, torch::kFloat64);
  const torch::Tensor kept = torch::ones_like(norms);
  for (;;) {
    const torch::Tensor scaled = design / norms * kept;
    const torch::Tensor x =
        std::get<0>(torch::linalg_lstsq(scaled, ones, std::nullopt, "gelsd")).flatten() * kept;
    if (x.min().item<double>() >= 0) {
      const torch::Tensor solution = x.abs() / norms;
      return {solution.data_ptr<double>(), solution.data_ptr<double>() + solution.numel()};
    }
    kept[x.argmin().item<int64_t>()] = 0;
  }
}

/// Sets the model's gradients aside, and gives them back together with the generator's state.
class SavedState {
 public:
  SavedState(const torch::nn::Module& model, torch::Device device)
      : parameters_(model.parameters()),
        gradients_(detail::gradients_of(parameters_)),
        generator_(at::globalContext().defaultGenerator(device)),
        random_state_(generator_.get_state()) {
    for (const torch::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  }
  ~SavedState() {
    for (size_t i = 0; i < parameters_.size(); ++i) parameters_[i].mutable_grad() = gradients_[i];
    generator_.set_state(random_state_);
  }
  SavedState(const SavedState&) = delete;
  SavedState& operator=(const SavedState&) = delete;

 private:
  std::vector<torch::Tensor> parameters_;
  std::vector<torch::Tensor> gradients_;
  at::Generator generator_;
  torch::Tensor random_state_;
};

CostModel measure_and_fit(torch::nn::Module& model, const ShapeLoss& loss,
                          const std::vector<BatchShape>& shapes, const CostTerms& terms) {
  std::vector<MeasuredPeak> peaks;
  for (const BatchShape shape : shapes) {
    const auto measure = [&] { peaks.push_back({shape, measure_peak(model, loss, shape)}); };
    if (detail::out_of_memory_in(measure)) {
      TORCH_WARN("calibrate_cost: the shape ", shape.rows, " x ", shape.length,
                 " ran out of memory and is left out.");
    }
  }
  return CostModel::fit(peaks, terms);
}

/// Rank 0's values on every rank.
template <class Value>
std::vector<Value> broadcast(c10d::ProcessGroup& group, const std::vector<Value>& values,
                             torch::Device device) {
  const auto share = [&](const torch::Tensor& tensor) {
    std::vector<torch::Tensor> tensors{tensor.to(device)};
    group.broadcast(tensors)->wait();
    return tensors[0].cpu();
  };
  const auto type = c10::CppTypeToScalarType<Value>::value;
  const auto size = share(torch::tensor({static_cast<int64_t>(values.size())})).item().toLong();
  if (size == 0) return {};
  const torch::Tensor shared =
      share(group.getRank() == 0 ? torch::tensor(values, type) : torch::empty({size}, type));
  return {shared.data_ptr<Value>(), shared.data_ptr<Value>() + size};
}

}  // namespace

std::vector<double> attention_terms(double rows, double length) {
  return {rows * length * length, rows * length, 1};
}

CostModel::CostModel(std::vector<double> coefficients, CostTerms terms)
    : coefficients_(std::move(coefficients)), terms_(std::move(terms)) {
  const size_t count = term_count("CostModel", terms_);
  require(coefficients_.size() == count, "CostModel: ", count, " terms need ", count,
          " coefficients, but there are ", coefficients_.size(), ".");
  for (const double coefficient : coefficients_) {
    require(std::isfinite(coefficient) && coefficient >= 0,
            "CostModel: a coefficient must be finite and not negative, but one is ", coefficient,
            ".");
  }
}

CostModel CostModel::fit(const std::vector<MeasuredPeak>& peaks, CostTerms terms) {
  std::vector<BatchShape> shapes;
  std::vector<double> bytes;
  for (const MeasuredPeak& peak : peaks) {
    require(std::isfinite(peak.bytes) && peak.bytes > 0,
            "CostModel::fit: a peak must be a positive number of bytes, but one is ", peak.bytes,
            ".");
    shapes.push_back(peak.shape);
    bytes.push_back(peak.bytes);
  }
  const torch::Tensor design = design_matrix("CostModel::fit", shapes, terms);
  CostModel cost(solve(design / torch::tensor(bytes, torch::kFloat64).unsqueeze(1)),
                 std::move(terms));
  const auto error = [&](const MeasuredPeak& peak) {
    return std::abs(cost.peak_bytes(peak.shape) / peak.bytes - 1);
  };
  const MeasuredPeak worst = std::ranges::max(peaks, {}, error);
  if (error(worst) > kTrustedError) {
    TORCH_WARN("CostModel::fit: the fit misses the peak of ", worst.shape.rows, " x ",
               worst.shape.length, " by ", std::lround(100 * error(worst)),
               "%. Measure shapes near those that will be trained, or use other terms.");
  }
  return cost;
}

double CostModel::peak_bytes(BatchShape shape) const {
  require_shape("CostModel::peak_bytes", shape);
  const std::vector<double> values = terms_at(terms_, shape, coefficients_.size());
  return std::inner_product(values.begin(), values.end(), coefficients_.begin(), 0.0);
}

double measure_peak(torch::nn::Module& model, const ShapeLoss& loss, BatchShape shape) {
  require_shape("measure_peak", shape);
  const torch::Device device = detail::device_of("measure_peak", model);
  const SavedState saved(model, device);
  const torch::AutoGradMode gradients_on(true);
  detail::PeakTracker tracker(device);
  loss(shape).backward();
  tracker.restart();
  loss(shape).backward();
  return static_cast<double>(tracker.peak_bytes(model));
}

CostModel calibrate_cost(torch::nn::Module& model, const ShapeLoss& loss,
                         const std::vector<BatchShape>& shapes, c10d::ProcessGroup* group,
                         const CostTerms& terms) {
  design_matrix("calibrate_cost", shapes, terms);
  if (group == nullptr) return measure_and_fit(model, loss, shapes, terms);

  const torch::Device device = detail::device_of("calibrate_cost", model);
  std::vector<double> coefficients;
  std::exception_ptr failure;
  std::string_view reason;
  try {
    if (group->getRank() == 0) {
      coefficients = measure_and_fit(model, loss, shapes, terms).coefficients();
    }
  } catch (const std::exception& error) {
    failure = std::current_exception();
    reason = error.what();
  }
  coefficients = broadcast(*group, coefficients, device);
  if (!coefficients.empty()) return CostModel(coefficients, terms);
  const auto message =
      broadcast(*group, std::vector<uint8_t>(reason.begin(), reason.end()), device);
  if (failure) std::rethrow_exception(failure);
  throw std::runtime_error("calibrate_cost failed on rank 0: " +
                           std::string(message.begin(), message.end()));
}

}  // namespace xray
