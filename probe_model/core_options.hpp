// The parts of the options that the core understands. Errors name `operation`.
#pragma once

#include <string_view>

#include "token_xray/measure.hpp"
#include "xray/tracing/token_loss.hpp"

namespace xray::detail {

torch::Dtype dtype_of(const Options& options);
DeclaredData data_of(const Options& options);
Layout layout_of(std::string_view operation, const Lengths& lengths, const Options& options);
ProbeSettings probe_settings_of(std::string_view operation, const Options& options);
TokenLoss loss_of(std::string_view operation, const Options& options);

/// Refuses any bad option.
void require_options(std::string_view operation, const Options& options);

}  // namespace xray::detail
