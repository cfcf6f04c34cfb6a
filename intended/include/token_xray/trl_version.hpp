#pragma once

namespace xray::intended {

/// The releases of TRL whose formulas are recorded. docs/preference-and-rl.md lists how they
/// differ.
enum class TrlVersion { v1_9, v1_20 };

}  // namespace xray::intended
