#include "tools/command/page/page.hpp"

namespace xray::page {

std::string html(std::string_view export_json) {
  constexpr std::string_view kSlot = "/* export */";
  const size_t slot = kTemplate.find(kSlot);
  std::string page(kTemplate.substr(0, slot));
  for (const char c : export_json) {
    // JSON has a < only inside strings. Without one, no text can end the script element.
    if (c == '<') {
      page += "\\u003c";
    } else {
      page += c;
    }
  }
  return page.append(kTemplate.substr(slot + kSlot.size()));
}

}  // namespace xray::page
