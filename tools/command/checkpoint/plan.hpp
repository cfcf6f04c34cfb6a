// All that `read` needs to know about a probe checkpoint. docs/checkpoints.md has the format.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "xray/tracing/probe_weights.hpp"

namespace xray::checkpoint {

inline constexpr std::string_view kPlanFile = "plan.json";

/// It holds the ids and logits themselves, so a release that draws others still reads it.
struct Plan {
  /// Each ends on EOS, so that a trainer which adds a missing one leaves them alone.
  Sequences sequences;
  /// Only `vocab`, `carrier` and `logits` are saved and used.
  detail::ProbeWeights planted;
  /// The fine read columns get 2^-fine_shift of the gradient of the coarse ones.
  int fine_shift = 0;
};

Plan make_plan(const std::vector<int64_t>& lengths);

/// A hash of the whole plan. The planted embedding carries it too.
uint64_t fingerprint(const Plan& plan);

/// The sequences as a trainer sees them that puts a BOS before each, or one more EOS after it.
detail::Batch batch_of(const Plan& plan, bool adds_bos = false, bool adds_eos = false);

std::string plan_json(const Plan& plan);

/// Both throw std::invalid_argument for a plan that is damaged, foreign or too new.
Plan plan_from_json(std::string_view json);
Plan load_plan(const std::filesystem::path& folder);

}  // namespace xray::checkpoint
