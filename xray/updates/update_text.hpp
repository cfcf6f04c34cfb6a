// Updates as messages and panels show them.
#pragma once

#include <optional>
#include <string>

#include "token_xray/detail/update_check.hpp"
#include "xray/panels/panel.hpp"
#include "xray/updates/update_record.hpp"

namespace xray::detail {

/// The closing line of a failure, which says where the fault enters. It begins with a line break.
std::string stage_line(const UpdateRecord& record, Stage enters, const Verdict& of_gradient);

/// As weight_panel, and with the stage. `enters` is the stage that a scenario expects.
Panel update_panel(const Checked& checked, const std::optional<Expectation>& expected = {},
                   Stage enters = Stage::none);

}  // namespace xray::detail
