#pragma once

#include <algorithm>
#include <vector>

#include "xray/panels/panel.hpp"

namespace xray::detail {

/// The exit status of a run of scenarios: 0 as expected, 1 a finding, and 2 if every surprise is a
/// missing reading or every scenario was skipped.
inline int exit_status(const std::vector<Panel>& panels) {
  const auto any = [&](auto holds) { return std::ranges::any_of(panels, holds); };
  if (any([](const Panel& p) { return !p.surprise.empty() && p.verdict != "no reading"; }))
    return 1;
  if (any([](const Panel& p) { return !p.surprise.empty(); })) return 2;
  return any([](const Panel& p) { return p.verdict != "skipped"; }) ? 0 : 2;
}

}  // namespace xray::detail
