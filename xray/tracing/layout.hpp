// The shape of a batch, before it has ids.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "token_xray/sequences.hpp"

namespace xray::detail {

inline constexpr int64_t kMaxTokens = 4'194'304;
inline constexpr int kReservedIds = 8;
/// In Layout::slots, a token that gets a tracer id.
inline constexpr int32_t kTracer = -1;

/// A sequence whose first `length` tokens repeat those of an earlier one.
struct SharedPrefix {
  int sequence;
  int source;
  int length;
};

/// Sequences as the model sees them, so with any BOS or EOS that the step adds.
struct Layout {
  std::vector<int> lengths;
  /// Per token, sequence after sequence: kTracer, or the reserved id that must stand there.
  std::vector<int32_t> slots;
  /// Per token: whether it is a target. A sequence's first token never is.
  std::vector<uint8_t> scored;
  /// In order of `sequence`.
  std::vector<SharedPrefix> shared;
  /// Sequences whose last token is meant to predict the next sequence's first.
  std::vector<int> boundary_targets;
  /// Whether each sequence's first or last token is left for the step to add.
  bool adds_first = false;
  bool adds_last = false;
  /// Ids below this are left to the user, for padding and special tokens.
  int reserved = kReservedIds;
  /// Up to this many tokens, each has an id of its own.
  int64_t unique_up_to = 240;
  uint64_t seed = 0;
  /// The reserved id that the step pads with.
  int pad_id = kPadId;
};

/// What a user says about their data and collator. See xray::Options for the fields.
struct DeclaredData {
  std::vector<int64_t> prompts;
  bool adds_bos = false;
  bool adds_eos = false;
  bool ends_with_eos = false;
  int64_t bos_id = kBosId;
  int64_t eos_id = kEosId;
  std::vector<int64_t> boundary_targets;
  uint64_t seed = 0;
};

/// Refuses no lengths, a length below 1 and more than kMaxTokens tokens, naming `operation`.
void require_lengths(std::string_view operation, const std::vector<int64_t>& lengths);

/// Checks the input, naming `operation` in any error.
Layout make_layout(std::string_view operation, const std::vector<int64_t>& lengths,
                   const DeclaredData& data = {});

}  // namespace xray::detail
