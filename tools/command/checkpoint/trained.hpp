// Finds the probe's tensors in what a trainer saved.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

#include "tools/command/checkpoint/plan.hpp"
#include "tools/command/checkpoint/safetensors.hpp"

namespace xray::checkpoint {

struct Trained {
  /// [V, hidden], without the fingerprint.
  Tensor embedding;
  std::optional<Tensor> head;
};

/// `path` is a safetensors file, a folder with one or with shards, or a folder with one such
/// checkpoint-N in it. Throws std::invalid_argument if it is damaged or comes from another plan.
Trained load_trained(const Plan& plan, const std::filesystem::path& path);

/// The files that a model.safetensors.index.json names.
std::vector<std::string> shards_in_index(std::string_view json);

}  // namespace xray::checkpoint
