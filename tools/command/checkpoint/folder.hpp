// The folder that `plan` makes.
#pragma once

#include <filesystem>

#include "tools/command/checkpoint/plan.hpp"

namespace xray::checkpoint {

/// Writes the model, its tokenizer, data.jsonl and the plan, all or nothing. Throws
/// std::invalid_argument unless the folder is new or empty.
void write_folder(const std::filesystem::path& folder, const Plan& plan);

}  // namespace xray::checkpoint
