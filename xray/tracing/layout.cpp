#include "xray/tracing/layout.hpp"

#include <algorithm>

#include "xray/support/require.hpp"

namespace xray::detail {

void require_lengths(std::string_view operation, const std::vector<int64_t>& lengths) {
  require(!lengths.empty(), operation,
          ": there are no lengths. Give the number of tokens in each sequence.");
  int64_t total = 0;
  for (size_t i = 0; i < lengths.size(); ++i) {
    require(lengths[i] >= 1, operation, ": every length must be at least 1, but lengths[", i,
            "] is ", lengths[i], ". Lengths count tokens, not targets.");
    require(lengths[i] <= kMaxTokens - total, operation,
            ": a batch holds at most 4,194,304 tokens, but this one passes that at lengths[", i,
            "]. Use fewer or shorter sequences.");
    total += lengths[i];
  }
}

Layout make_layout(std::string_view operation, const std::vector<int64_t>& lengths,
                   const DeclaredData& data) {
  require_lengths(operation, lengths);
  require(data.prompts.empty() || data.prompts.size() == lengths.size(), operation, ": there are ",
          lengths.size(), " lengths but ", data.prompts.size(),
          " prompts. Give one prompt length for each sequence.");
  require(!(data.adds_eos && data.ends_with_eos), operation,
          ": adds_eos and ends_with_eos exclude each other. Either the step adds the EOS or the "
          "data holds it.");
  for (const int64_t id : {data.bos_id, data.eos_id}) {
    require(id >= 0 && id < kReservedIds, operation, ": bos_id and eos_id must be from 0 to ",
            kReservedIds - 1, ", the ids that are free for special tokens, but one is ", id, ".");
  }

  Layout layout{.adds_first = data.adds_bos, .adds_last = data.adds_eos, .seed = data.seed};
  for (size_t i = 0; i < lengths.size(); ++i) {
    const int64_t prompt = data.prompts.empty() ? 0 : data.prompts[i];
    require(prompt >= 0 && prompt <= lengths[i], operation, ": prompts[", i, "] is ", prompt,
            ", but must be from 0 to the sequence's length, ", lengths[i], ".");
    const int length = lengths[i] + data.adds_bos + data.adds_eos;
    const int masked = std::max<int64_t>(1, prompt + data.adds_bos);
    layout.lengths.push_back(length);
    layout.slots.insert(layout.slots.end(), length, kTracer);
    if (data.adds_bos) layout.slots.end()[-length] = data.bos_id;
    if (data.adds_eos || data.ends_with_eos) layout.slots.back() = data.eos_id;
    layout.scored.insert(layout.scored.end(), masked, 0);
    layout.scored.insert(layout.scored.end(), length - masked, 1);
  }
  for (const int64_t i : data.boundary_targets) {
    require(i >= 0 && i < std::ssize(lengths) - 1, operation, ": boundary_targets names sequence ",
            i, ", but only a sequence that has a next one can predict it.");
    layout.boundary_targets.push_back(i);
  }
  require(!layout.boundary_targets.empty() || std::ranges::count(layout.scored, 1) > 0, operation,
          ": there is no target at all. A sequence of length L has L - 1 targets, less its prompt, "
          "so make one longer.");
  return layout;
}

}  // namespace xray::detail
