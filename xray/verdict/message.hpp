// The text of a verdict: the finding, then the evidence, then the remedy.
#pragma once

#include <string>

#include "xray/report/reading.hpp"

namespace xray::detail {

/// "Cause: …" and "  Fix: …" for each cause.
std::string cause_lines(const std::vector<Cause>& causes);

std::string verdict_message(const Reading& reading, const Objective& intended,
                            const Verdict& verdict);

}  // namespace xray::detail
