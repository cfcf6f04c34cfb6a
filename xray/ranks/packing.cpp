#include "xray/ranks/packing.hpp"

#include <charconv>

namespace xray::detail {

std::string pack(const Fields& fields) {
  std::string packed;
  for (const auto& field : fields) packed.append(std::to_string(field.size()) + ":").append(field);
  return packed;
}

Fields unpack(std::string_view packed) {
  Fields fields;
  while (auto field = take_field(packed)) fields.push_back(std::move(*field));
  return fields;
}

std::optional<std::string> take_field(std::string_view& packed) {
  const size_t colon = packed.find(':');
  if (colon == std::string_view::npos) return std::nullopt;
  size_t size = 0;
  const std::string_view digits = packed.substr(0, colon);
  std::from_chars(digits.data(), digits.data() + digits.size(), size);
  if (packed.size() - colon - 1 < size) return std::nullopt;
  std::string field(packed.substr(colon + 1, size));
  packed.remove_prefix(colon + 1 + size);
  return field;
}

}  // namespace xray::detail
