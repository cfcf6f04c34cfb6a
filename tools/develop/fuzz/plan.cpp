// plan.json.
#include "tools/command/checkpoint/plan.hpp"

#include <cstdlib>
#include <optional>
#include <stdexcept>

#include "tools/develop/fuzz/json_mutator.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace xray::checkpoint;
  std::optional<Plan> plan;
  try {
    plan = plan_from_json(std::string(data, data + size));
    batch_of(*plan);
  } catch (const std::invalid_argument&) {
    return 0;
  }
  if (fingerprint(plan_from_json(plan_json(*plan))) != fingerprint(*plan)) std::abort();
  return 0;
}
