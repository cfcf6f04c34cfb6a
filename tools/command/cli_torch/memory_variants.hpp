// Ways to train one small LLaMA, each with its bytes and the weights that it gives.
#pragma once

#include <string>
#include <vector>

namespace xray::cli {

/// One update: `rows` sequences of `length` tokens.
struct Workload {
  int rows;
  int length;
  int microbatches;
};

std::vector<std::string> memory_variants();

/// One line of JSON. It measures on the accelerator if there is one.
std::string measure_variant(const std::string& name, const Workload& workload);

}  // namespace xray::cli
