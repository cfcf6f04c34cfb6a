#include "probe_model/operation_observer.hpp"

#include <utility>

#include "probe_model/instrument_at_work.hpp"

namespace xray::detail {
namespace {

thread_local const OperationObserver* active = nullptr;

std::unique_ptr<at::ObserverContext> before_operation(const at::RecordFunction& operation) {
  if (active == nullptr || instrument_at_work()) return nullptr;
  const InstrumentAtWork at_work;
  if (!active->before(operation.name(), operation.inputs())) return nullptr;
  struct Observed : at::ObserverContext {};
  return std::make_unique<Observed>();
}

void after_operation(const at::RecordFunction& /*operation*/, at::ObserverContext* observed) {
  if (observed == nullptr) return;
  const InstrumentAtWork at_work;
  active->after();
}

}  // namespace

OperationObserver::OperationObserver(Before before, After after)
    : before(std::move(before)),
      after(std::move(after)),
      outer_(std::exchange(active, this)),
      callback_(
          at::addThreadLocalCallback(at::RecordFunctionCallback(before_operation, after_operation)
                                         .needsInputs(true)
                                         .scopes({at::RecordScope::FUNCTION}))) {}

OperationObserver::~OperationObserver() {
  at::removeCallback(callback_);
  active = outer_;
}

}  // namespace xray::detail
