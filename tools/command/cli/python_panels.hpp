#pragma once

#include <string>
#include <vector>

#include "xray/panels/panel.hpp"

namespace xray::cli {

/// Throws unless the interpreter, a path or a name on PATH, can be run.
void require_interpreter(const std::string& interpreter);

/// Runs the Python scenarios whose ids match the glob in that interpreter. Its progress goes to
/// stderr. A scenario whose library is missing comes back as skipped.
/// Throws, with the cause, if the interpreter is missing, cannot import token_xray, or crashes.
std::vector<detail::Panel> python_panels(const std::string& interpreter,
                                         const std::string& only_glob);

}  // namespace xray::cli
