#include "xray/leaks/leak_batch.hpp"

#include <algorithm>
#include <set>

#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

/// The time of the user's loss grows with the vocabulary, so a large batch repeats about this many
/// tracer ids.
constexpr int kIdBudget = 1024;
constexpr int kIdsPerSequence = 4;
/// Left free at the top of the vocabulary, where some collators put their padding.
constexpr int kSpareIds = 4;

}  // namespace

LeakBatch::LeakBatch(std::string_view operation, LeakRequest request)
    : request_(std::move(request)) {
  const std::vector<int64_t>& lengths = request_.lengths;
  require_lengths(operation, lengths);
  require(lengths.size() <= kMaxLeakSequences, operation, ": at most 4,096 sequences, but got ",
          lengths.size(), ". Check a part of the batch.");
  require(lengths.size() >= 2 || request_.documents_attend, operation,
          ": a check across sequences needs at least two, but got 1. Give more lengths, or set "
          "documents_attend to check only for future tokens and padding.");
  for (size_t i = 0; i < lengths.size(); ++i) {
    require(lengths[i] > 1 || !request_.ends_with_eos, operation,
            ": with ends_with_eos every length must be at least 2, but lengths[", i, "] is 1.");
    token_starts_.push_back(tokens() + static_cast<int>(lengths[i]));
  }
  require(!maps_tokens() || tokens() <= kMaxMappedTokens, operation,
          ": a token map takes at most 1,024 tokens, but the lengths add up to ", tokens(),
          ". Use shorter sequences.");
  for (const auto& [name, id] :
       {std::pair{"bos_id", request_.bos_id}, {"eos_id", request_.eos_id}}) {
    require(id >= 0 && id < request_.reserved, operation, ": ", name, " must be from 0 to ",
            request_.reserved - 1, ", the ids that are free for special tokens, but is ", id, ".");
  }
  assign_groups(operation);
  assign_ids(operation);
}

void LeakBatch::assign_groups(std::string_view operation) {
  group_.assign(request_.lengths.size(), kNobody);
  for (size_t group = 0; group < request_.attending_groups.size(); ++group) {
    for (const int64_t member : request_.attending_groups[group]) {
      require(member >= 0 && member < std::ssize(group_), operation, ": attending_groups[", group,
              "] names sequence ", member, ", but the sequences are 0 to ", group_.size() - 1, ".");
      require(group_[member] == kNobody, operation, ": attending_groups names sequence ", member,
              " twice. Each sequence can be in one group.");
      group_[member] = static_cast<int>(group);
    }
  }
}

void LeakBatch::assign_ids(std::string_view operation) {
  const int count = static_cast<int>(request_.lengths.size());
  int64_t each = is_small() ? tokens() : std::clamp(kIdBudget / count, 1, kIdsPerSequence);
  if (request_.fixed_vocab > 0) {
    const int64_t needed = request_.reserved + kSpareIds + (maps_tokens() ? tokens() : count);
    require(request_.fixed_vocab >= needed, operation, ": this batch needs ", needed,
            " ids, but the model's embedding has ", request_.fixed_vocab,
            ". Give the model a larger vocabulary, or check a smaller batch.");
    const int64_t room = request_.fixed_vocab - request_.reserved - kSpareIds;
    if (room < tokens()) each = std::min(each, room / count);
  }

  origins_.resize(request_.reserved);
  given_.resize(request_.reserved);
  for (int i = 0; i < count; ++i) {
    const int64_t first = std::ssize(origins_);
    std::vector<int64_t>& ids = sequences_.emplace_back();
    int64_t tracers = 0;
    for (int index = 0; index < request_.lengths[i]; ++index) {
      int64_t id = request_.slots.empty() ? kTracer : request_.slots.at(token_starts_[i] + index);
      if (request_.ends_with_eos && index + 1 == request_.lengths[i]) id = request_.eos_id;
      if (id == kTracer) {
        // The first id is used once if there are others, so that it marks the start.
        id = first + (tracers == 0 || each == 1 ? 0 : 1 + (tracers - 1) % (each - 1));
        if (id == std::ssize(origins_)) origins_.push_back({i, index});
        ++tracers;
      } else {
        given_.at(id) = true;
      }
      ids.push_back(id);
    }
  }
  vocab_ = static_cast<int>(origins_.size()) + kSpareIds;
}

bool LeakBatch::has_users_lengths() const {
  return !request_.every_cut && request_.lengths != default_lengths().values();
}

bool LeakBatch::may_attend(int reader, int source) const {
  return request_.documents_attend ||
         (group_[reader] != kNobody && group_[reader] == group_[source]);
}

int LeakBatch::sequence_of(int64_t id) const {
  return id >= 0 && id < std::ssize(origins_) ? origins_[id].sequence : kNobody;
}

bool LeakBatch::is_special(const Rows& rows, int place) const {
  const int64_t id = rows.ids[place];
  const int64_t pad = request_.pad_id;
  const bool declared = given_.at(pad) || (request_.adds_bos && request_.bos_id == pad) ||
                        (request_.adds_eos && request_.eos_id == pad);
  return sequence_of(id) == kNobody && (id != pad || declared) &&
         (rows.marks.real.empty() || rows.marks.real[place] != 0);
}

bool LeakBatch::opens(const Rows& rows, int place) const {
  const int64_t id = rows.ids[place];
  return sequence_of(id) != kNobody && sequence_of(id - 1) != sequence_of(id) &&
         (place % rows.length == 0 || rows.ids[place - 1] != id);
}

void LeakBatch::claim_given(Rows& rows, int place, int step) const {
  const Origin& origin = origins_[rows.ids[place]];
  const std::vector<int64_t>& ids = sequences_[origin.sequence];
  const int row = place - place % rows.length;
  const auto is_given = [&](int at) {
    return at >= row && at < row + rows.length && is_special(rows, at) && rows.ids[at] >= 0 &&
           rows.ids[at] < request_.reserved && given_[rows.ids[at]];
  };
  int end = place + step;
  while (is_given(end)) end += step;
  if (end == place + step) return;

  // Special tokens inside a sequence, or where the end of a row splits it, all belong to it.
  const bool inside = end < row ? !opens(rows, place)
                                : end < row + rows.length && !opens(rows, std::max(place, end)) &&
                                      sequence_of(rows.ids[end]) == origin.sequence;
  // At either end it takes only as many as it was given. The rest are a neighbour's, or padding.
  const auto is_tracer = [&](int64_t id) { return sequence_of(id) != kNobody; };
  const auto own = step > 0 ? std::find_if(ids.rbegin(), ids.rend(), is_tracer) - ids.rbegin()
                            : std::ranges::find_if(ids, is_tracer) - ids.begin();
  for (int at = place + step; at != end && (inside || std::abs(at - place) <= own); at += step) {
    rows.owner[at] = origin.sequence;
  }
}

void LeakBatch::assign_owners(Rows& rows) const {
  rows.owner.resize(rows.size());
  for (int place = 0; place < rows.size(); ++place)
    rows.owner[place] = sequence_of(rows.ids[place]);
  std::vector<int> starts;
  for (int place = 0; place < rows.size(); ++place) {
    if (sequence_of(rows.ids[place]) == kNobody) continue;
    claim_given(rows, place, -1);
    claim_given(rows, place, 1);
    if (!opens(rows, place)) continue;
    starts.push_back(place - std::min(origins_[rows.ids[place]].index, place % rows.length));
  }

  const auto is_added = [&](int at) { return rows.owner[at] == kNobody && is_special(rows, at); };
  const auto added_before = [&](int place) -> int64_t {
    return place % rows.length > 0 && is_added(place - 1) ? rows.ids[place - 1] : kNobody;
  };
  std::set<int64_t> openers;
  for (const int start : starts) openers.insert(added_before(start));
  rows.inferred_bos = !request_.adds_bos && openers.size() == 1 ? *openers.begin() : kNobody;
  const int64_t bos = request_.adds_bos ? request_.bos_id : rows.inferred_bos;
  for (const int start : starts) {
    if (bos != kNobody && added_before(start) == bos) rows.owner[start - 1] = rows.owner[start];
  }

  // Backwards, so that each sequence takes one closing token and no more.
  for (int place = rows.size() - 1; place >= 0; --place) {
    if (!is_added(place)) continue;
    if (place % rows.length > 0) {
      rows.owner[place] = rows.owner[place - 1];
    } else if (request_.documents_attend && rows.length > 1) {
      // A stream that is cut into rows can leave a separator at the start of one.
      rows.owner[place] = rows.owner[place + 1];
    }
  }
}

int LeakBatch::token_at(const Rows& rows, int place) const {
  const int sequence = rows.owner[place];
  if (sequence == kNobody) return kNobody;
  const std::vector<int64_t>& ids = sequences_[sequence];
  // A special token is counted from the nearest tracer.
  for (const int step : {-1, 1}) {
    for (int at = place; at >= 0 && at < rows.size() && rows.owner[at] == sequence; at += step) {
      if (sequence_of(rows.ids[at]) == kNobody) continue;
      const int index = origins_[rows.ids[at]].index + place - at;
      const bool given = index >= 0 && index < std::ssize(ids) && ids[index] == rows.ids[place];
      return given ? token_starts_[sequence] + index : kNobody;
    }
  }
  return kNobody;
}

}  // namespace xray::detail
