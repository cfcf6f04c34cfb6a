// Random bytes seldom stay JSON, so most mutations change one value of the parsed document.
#pragma once

#include <algorithm>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <random>
#include <vector>

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace xray::fuzz {

using Json = nlohmann::json;

/// Descends at random and stops at random, so that a short member is picked as often as a long one.
inline Json& any_value(Json& json, std::minstd_rand& random) {
  Json* value = &json;
  while (value->is_structured() && !value->empty()) {
    value = &*std::next(value->begin(), random() % value->size());
    if (value->size() < 3 ? random() % 8 == 0 : random() % 16 == 0) break;
  }
  return *value;
}

inline void mutate(Json& json, std::minstd_rand& random) {
  static const Json edges = Json::parse(R"([
      0, 1, -1, 2, 3, 0.5, -0.5, 1e-9, 5e-324, 1e-200, 1e200, 1e308, -1e308, 4194304, 2147483647,
      -2147483648, 4294967297, 18446744073709551615, null, true, false, "", "float16", "padding",
      [], [0], [0, 1], [[]], [[0, 1]], [[[0]], [[1]]], {}, {"id": "", "text": "", "fix": ""}])");
  const Json other = random() % 3 == 0 ? any_value(json, random) : edges[random() % edges.size()];
  Json& value = any_value(json, random);
  const bool coin = random() % 2 == 0;
  if (value.is_number() && coin) {
    const int step = static_cast<int>(random() % 5) - 2;
    const double number = value;
    value = value.is_number_integer() && std::abs(number) < 1e9 ? Json(value.get<int>() + step)
                                                                : Json(number * step / 2);
  } else if (value.is_structured() && !value.empty() && coin) {
    value.erase(std::next(value.begin(), random() % value.size()));
  } else if (value.is_array() && random() % 2 == 0) {
    value.push_back(value.empty() ? other : Json(value.back()));
  } else {
    value = other;
  }
}

}  // namespace xray::fuzz

/// libFuzzer calls this in each fuzzer whose one source includes this header.
extern "C" [[gnu::used]] inline size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size,
                                                               size_t max_size, unsigned seed) {
  using namespace xray::fuzz;
  std::minstd_rand random(seed);
  const bool shallow =
      std::count(data, data + size, '[') + std::count(data, data + size, '{') < 999;
  if (!shallow || random() % 8 == 0) return LLVMFuzzerMutate(data, size, max_size);
  Json json = Json::parse(data, data + size, nullptr, false);
  if (json.is_discarded()) return LLVMFuzzerMutate(data, size, max_size);
  mutate(json, random);
  const std::string text = json.dump();
  if (text.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::ranges::copy(text, data);
  return text.size();
}
