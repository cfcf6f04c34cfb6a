#pragma once

#include <string>
#include <string_view>

namespace xray::page {

/// page.html with its style and scripts.
extern const std::string_view kTemplate;

/// One self-contained page that shows an export.
std::string html(std::string_view export_json);

}  // namespace xray::page
