#pragma once

#include <gmock/gmock.h>
#include <torch/torch.h>

#include <string>
#include <vector>

/// Collects this thread's LibTorch warnings while it lives.
class Warnings : c10::WarningHandler {
 public:
  std::vector<std::string> take() { return std::exchange(texts_, {}); }

 private:
  void process(const c10::Warning& warning) override { texts_.push_back(warning.msg()); }

  std::vector<std::string> texts_;
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

inline auto Refuses(const std::string& reason) {
  return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(reason));
}
