// LibTorch has no hooks on optimizers or on clipping, but it can report each tensor operation.
#pragma once

#include <ATen/record_function.h>

#include <functional>
#include <string_view>

namespace xray::detail {

/// While it lives, it is told of this thread's operations, except for the instrument's own.
class OperationObserver {
 public:
  /// Takes a name such as "aten::add_" and the arguments. Returns whether to call `After` too.
  using Before = std::function<bool(std::string_view name, c10::ArrayRef<const c10::IValue>)>;
  using After = std::function<void()>;

  OperationObserver(Before before, After after);
  OperationObserver(const OperationObserver&) = delete;
  OperationObserver& operator=(const OperationObserver&) = delete;
  ~OperationObserver();

  const Before before;
  const After after;

 private:
  const OperationObserver* outer_;
  at::CallbackHandle callback_;
};

}  // namespace xray::detail
