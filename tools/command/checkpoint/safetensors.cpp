#include "tools/command/checkpoint/safetensors.hpp"

#include <bit>
#include <cstring>
#include <utility>

#include "xray/report/json.hpp"
#include "xray/support/files.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;

static_assert(std::endian::native == std::endian::little);

constexpr uint64_t kMaxHeaderBytes = uint64_t{16} << 20;

std::string bytes_at(std::istream& file, uint64_t offset, uint64_t size) {
  std::string bytes(size, '\0');
  require(!file.seekg(offset).read(bytes.data(), size).fail(), "the file cannot be read.");
  return bytes;
}

double from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 0x1f;
  const int fraction = bits & 0x3ff;
  const double size = exponent == 0x1f ? (fraction == 0 ? INFINITY : NAN)
                      : exponent == 0  ? std::ldexp(fraction, -24)
                                       : std::ldexp(fraction + 0x400, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

template <class Stored, class Convert = std::identity>
Tensor decode(std::istream& file, const Entry& entry, const Convert& convert = {}) {
  double count = 1;
  for (const int64_t size : entry.shape) count *= size;
  require(count * sizeof(Stored) == entry.bytes,
          "the checkpoint is damaged: a tensor's shape does not match its ", entry.bytes,
          " bytes.");
  const std::string bytes = bytes_at(file, entry.offset, entry.bytes);
  Tensor tensor{entry.shape, std::vector<double>(bytes.size() / sizeof(Stored))};
  for (size_t i = 0; i < tensor.values.size(); ++i) {
    Stored value;
    std::memcpy(&value, &bytes[i * sizeof value], sizeof value);
    tensor.values[i] = convert(value);
  }
  return tensor;
}

std::vector<int64_t> counts_in(const nlohmann::json& json) {
  std::vector<int64_t> counts;
  for (const auto& count : json.get_ref<const nlohmann::json::array_t&>()) {
    require(count.is_number_unsigned() && count.get<uint64_t>() < uint64_t{1} << 53,
            "the checkpoint is damaged: a shape or an offset is not a count.");
    counts.push_back(count.get<int64_t>());
  }
  return counts;
}

template <class Value>
void append(std::string& bytes, Value value) {
  bytes.append(std::bit_cast<std::array<char, sizeof value>>(value).data(), sizeof value);
}

}  // namespace

std::string safetensors_bytes(const Tensors& tensors) {
  nlohmann::json entries = {{"__metadata__", {{"format", "pt"}}}};
  size_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    const size_t begin = std::exchange(end, end + tensor.values.size() * sizeof(float));
    entries[name] = {{"dtype", "F32"}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
  }
  std::string header = dump(entries);
  header.resize((header.size() + 7) / 8 * 8, ' ');
  std::string bytes;
  bytes.reserve(sizeof(uint64_t) + header.size() + end);
  append<uint64_t>(bytes, header.size());
  bytes += header;
  for (const auto& [name, tensor] : tensors) {
    for (const double value : tensor.values) append<float>(bytes, value);
  }
  return bytes;
}

std::map<std::string, Entry> read_entries(std::istream& file) {
  const int64_t size = file.seekg(0, std::ios::end).tellg();
  require(size >= 0, "the file cannot be read.");
  uint64_t length = 0;
  require(size > sizeof length, "the checkpoint is empty or cut short: it has ", size, " bytes.");
  const std::string start = bytes_at(file, 0, sizeof length + 1);
  std::memcpy(&length, start.data(), sizeof length);
  require(start.back() == '{',
          "this is not a safetensors file, or it is damaged. Save the model as safetensors.");
  require(length <= kMaxHeaderBytes, "the checkpoint is damaged or too large: its header claims ",
          length, " bytes, but the limit is ", kMaxHeaderBytes, ".");
  const uint64_t first = sizeof length + length;
  require(first <= size, "the checkpoint is cut short inside its header.");

  const nlohmann::json header = parse_json(bytes_at(file, sizeof length, length));
  return reading_json("checkpoint", [&] {
    std::map<std::string, Entry> entries;
    std::vector<std::vector<int64_t>> ranges;
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto& range = ranges.emplace_back(counts_in(entry.at("data_offsets")));
      require(range.size() == 2 && range[0] <= range[1],
              "the checkpoint is damaged: a tensor has no range of bytes.");
      entries[name] = {entry.at("dtype").get<std::string>(), counts_in(entry.at("shape")),
                       first + range[0], static_cast<uint64_t>(range[1] - range[0])};
    }
    std::ranges::sort(ranges);
    uint64_t end = 0;
    for (const auto& range : ranges) {
      require(range[0] == std::exchange(end, range[1]),
              "the checkpoint is damaged: its tensors overlap or leave a gap.");
    }
    require(first + end == size, "the checkpoint is ", first + end > size ? "cut short" : "damaged",
            ": it has ", size, " bytes, but its header says ", first + end, ".");
    return entries;
  });
}

Tensor read_tensor(std::istream& file, const Entry& entry) {
  if (entry.dtype == "F64") return decode<double>(file, entry);
  if (entry.dtype == "F32") return decode<float>(file, entry);
  if (entry.dtype == "F16") return decode<uint16_t>(file, entry, from_float16);
  require(entry.dtype == "BF16", "the weights are saved as ", dump(entry.dtype.substr(0, 20)),
          ", but only F64, F32, F16 and BF16 can be read. Turn quantization off.");
  return decode<uint16_t>(file, entry,
                          [](uint32_t bits) { return std::bit_cast<float>(bits << 16); });
}

}  // namespace xray::checkpoint
