// The sequences of a leak check, and how to find them again in whatever a step makes of them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "xray/tracing/layout.hpp"

namespace xray::detail {

inline constexpr int kMaxLeakSequences = 4096;
inline constexpr int kMaxMappedTokens = 1024;
/// Up to this many tokens, each has an id of its own and is tested against its future.
inline constexpr int kSmallLeakBatch = 256;
/// Stands for no sequence, token or forward pass.
inline constexpr int kNobody = -1;
/// A floating mask hides a key by adding less than this to its score.
inline constexpr double kHiddenScore = -1000;
/// Weights that start at zero are replaced by random ones with this standard deviation.
inline constexpr double kFillingDeviation = 0.1;

/// What to check. The fields without a comment are those of xray::LeakOptions.
struct LeakRequest {
  std::vector<int64_t> lengths;
  bool documents_attend = false;
  std::vector<std::vector<int64_t>> attending_groups;
  bool token_map = false;
  bool adds_bos = false;
  bool ends_with_eos = false;
  int64_t bos_id = kBosId;
  int64_t eos_id = kEosId;
  /// The size of a vocabulary that cannot grow, or 0.
  int64_t fixed_vocab = 0;
  /// Ids below this are left to the user.
  int reserved = kReservedIds;
  /// As in Layout: per token, kTracer or the reserved id that must stand there. Empty: all tracers.
  std::vector<int32_t> slots{};
  /// The step closes each sequence with eos_id. It matters only where that is the pad id.
  bool adds_eos = false;
  int64_t pad_id = kPadId;
  /// Tests every token against its future, however large the batch is.
  bool every_cut = false;
};

/// The inputs that mark padding and the starts of documents for a forward pass. A vector is empty
/// if the model got no such input, and otherwise has one value per place, row after row.
struct Marks {
  /// False for a model whose inputs cannot be observed.
  bool seen = false;
  /// From a padding mask: non-zero at real tokens.
  std::vector<int64_t> real;
  /// From a mask of queries by keys: the first column that each query may see.
  std::vector<int64_t> first_key;
  std::vector<int64_t> positions;
  /// The place at which each document starts; this one has a value per document.
  std::vector<int64_t> cumulative_lengths;
  bool cache = false;  ///< Whether a key-value cache was in use.
  /// Whether that cache already held keys that carry no gradient.
  bool detached_cache = false;
  /// The kinds of layer that mix tokens. `stateful` is a convolution or a recurrence.
  bool attention = true;
  bool stateful = false;
};

/// The input of one forward pass. A place is an index into `ids`: row · length + column.
struct Rows {
  int length = 0;
  std::vector<int64_t> ids;
  Marks marks;
  /// Per place: the sequence that it belongs to, or kNobody for padding.
  std::vector<int> owner;
  /// The id that stood before every sequence and so was taken for a BOS, or kNobody.
  int64_t inferred_bos = kNobody;

  int size() const { return static_cast<int>(ids.size()); }
};

/// Gives each sequence a few tracer ids that no other has.
class LeakBatch {
 public:
  /// Checks the request, naming `operation` in any error.
  LeakBatch(std::string_view operation, LeakRequest request);

  const Sequences& sequences() const { return sequences_; }
  std::vector<int> lengths() const { return {request_.lengths.begin(), request_.lengths.end()}; }
  int size() const { return static_cast<int>(sequences_.size()); }
  int tokens() const { return token_starts_.back(); }
  int vocab() const { return vocab_; }
  bool maps_tokens() const { return request_.token_map; }
  bool checks_across() const { return !request_.documents_attend; }
  bool is_small() const { return tokens() <= kSmallLeakBatch || maps_tokens(); }
  bool cuts_everywhere() const { return is_small() || request_.every_cut; }
  /// False for the default lengths, and for a trainer's batch whose lengths were left open.
  bool has_users_lengths() const;
  int64_t bos_id() const { return request_.bos_id; }

  /// Whether `reader` is meant to see `source` where that comes before it.
  bool may_attend(int reader, int source) const;

  /// The sequence that has this id, or kNobody.
  int sequence_of(int64_t id) const;

  /// Whether a sequence's first tracer id stands at this place.
  bool opens(const Rows& rows, int place) const;

  /// Fills in `owner` and `inferred_bos`. A special token is part of a sequence if it was given
  /// so, or if the step put it right before or after. Any other is padding.
  void assign_owners(Rows& rows) const;

  /// In a small batch: the token at a place, counted over all sequences. kNobody for a token that
  /// the step added.
  int token_at(const Rows& rows, int place) const;

 private:
  void assign_groups(std::string_view operation);
  void assign_ids(std::string_view operation);
  bool is_special(const Rows& rows, int place) const;
  /// Gives the sequence at `place` its own special tokens next to it: those after it if `step` is
  /// 1, and those before it if it is -1.
  void claim_given(Rows& rows, int place, int step) const;

  LeakRequest request_;
  Sequences sequences_;
  std::vector<int> token_starts_{0};
  std::vector<int> group_;
  /// The sequence that a tracer id belongs to, and the index at which it first stands there.
  struct Origin {
    int sequence = kNobody;
    int index = 0;
  };
  std::vector<Origin> origins_;
  /// Per reserved id: whether some sequence holds it.
  std::vector<bool> given_;
  int vocab_ = 0;
};

}  // namespace xray::detail
