// What `token-xray page` reads. Any input is either refused with std::invalid_argument, or becomes
// an export that reads back as itself.
#include "xray/saved/saved.hpp"

#include <cstdlib>

#include "tools/develop/fuzz/json_mutator.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using xray::detail::saved_as_export;
  const std::string json(data, data + size);
  std::optional<std::string> objective;
  if (json.find("token-xray-report") != std::string::npos && size % 4 >= 2) {
    objective = size % 4 == 2 ? "sequence-mean" : "pure-rescaling";
  }
  std::string exported;
  try {
    exported = saved_as_export(json, "report", objective);
  } catch (const std::invalid_argument&) {
    return 0;
  }
  if (saved_as_export(exported) != exported) std::abort();
  return 0;
}
