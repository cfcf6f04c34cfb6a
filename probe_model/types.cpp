#include "probe_model/types.hpp"

#include <algorithm>
#include <utility>

namespace xray::detail {
namespace {

thread_local Precision* watched = nullptr;

std::unique_ptr<at::ObserverContext> note_types(const at::RecordFunction& node) {
  if (watched == nullptr) return nullptr;
  for (const c10::IValue& input : node.inputs()) {
    if (!input.isTensor() || !input.toTensor().defined()) continue;
    *watched = std::max(*watched, precision_of(input.toTensor().scalar_type()).value_or(*watched));
  }
  return nullptr;
}

}  // namespace

std::optional<Precision> precision_of(at::ScalarType dtype) {
  if (dtype == at::kDouble) return Precision::float64;
  if (dtype == at::kFloat) return Precision::float32;
  if (dtype == at::kHalf) return Precision::float16;
  if (dtype == at::kBFloat16) return Precision::bfloat16;
  return std::nullopt;
}

BackwardTypes::BackwardTypes(Precision& coarsest)
    : outer_(std::exchange(watched, &coarsest)),
      callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(note_types)
                                               .needsInputs(true)
                                               .scopes({at::RecordScope::BACKWARD_FUNCTION}))) {}

BackwardTypes::~BackwardTypes() {
  at::removeCallback(callback_);
  watched = outer_;
}

}  // namespace xray::detail
