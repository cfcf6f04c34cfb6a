// The file behind `plan --lengths-from`.
#include "tools/command/checkpoint/lengths.hpp"

#include <cstdlib>
#include <stdexcept>

#include "xray/tracing/layout.hpp"

namespace {

/// Empty if the file is refused.
std::vector<int64_t> lengths_in(const std::string& file, const std::string& column) {
  try {
    return xray::checkpoint::parse_lengths(file, column);
  } catch (const std::invalid_argument&) {
    return {};
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string file(data, data + size);
  lengths_in(file, "size");
  const std::vector<int64_t> lengths = lengths_in(file, "");
  if (!lengths.empty()) xray::detail::require_lengths("fuzz", lengths);
  // As Windows saves it, with blank lines around it, a file must give the same.
  if (size == 0 || data[0] >= 0x80 || file.find('\r') != std::string::npos) return 0;
  std::string windows = "\xef\xbb\xbf\r\n";
  for (const char c : file + "\n\n") windows += c == '\n' ? "\r\n" : std::string(1, c);
  if (lengths_in(windows, "") != lengths) std::abort();
  return 0;
}
