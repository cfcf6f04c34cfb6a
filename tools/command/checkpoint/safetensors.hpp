// The safetensors format: the header's length in 8 bytes, the header in JSON, then the values.
#pragma once

#include <cstdint>
#include <istream>
#include <map>
#include <string>
#include <vector>

namespace xray::checkpoint {

struct Tensor {
  std::vector<int64_t> shape;
  std::vector<double> values;

  /// Of a matrix.
  double& at(size_t row, size_t column) { return values[row * shape[1] + column]; }
  double at(size_t row, size_t column) const { return values[row * shape[1] + column]; }
};

using Tensors = std::map<std::string, Tensor>;

/// A whole file, in float32.
std::string safetensors_bytes(const Tensors& tensors);

/// Where a tensor lies in its file.
struct Entry {
  std::string dtype;
  std::vector<int64_t> shape;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

/// Throws std::invalid_argument unless the header is sound and the file as long as it says.
std::map<std::string, Entry> read_entries(std::istream& file);

/// Reads float64, float32, float16 or bfloat16.
Tensor read_tensor(std::istream& file, const Entry& entry);

}  // namespace xray::checkpoint
