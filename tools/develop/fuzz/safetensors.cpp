// A safetensors file, or an index of shards.
#include "tools/command/checkpoint/safetensors.hpp"

#include <cstdlib>
#include <sstream>
#include <stdexcept>

#include "tools/command/checkpoint/trained.hpp"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace xray::checkpoint;
  const std::string bytes(data, data + size);
  try {
    if (bytes.starts_with("{\"")) {
      for (const std::string& name : shards_in_index(bytes)) {
        if (name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) std::abort();
      }
      return 0;
    }
    std::istringstream file(bytes);
    for (const auto& [name, entry] : read_entries(file)) {
      const Tensor tensor = read_tensor(file, entry);
      uint64_t count = 1;
      for (const int64_t extent : tensor.shape) count *= extent;
      if (count != tensor.values.size()) std::abort();
    }
  } catch (const std::invalid_argument&) {
    return 0;
  }
  return 0;
}
