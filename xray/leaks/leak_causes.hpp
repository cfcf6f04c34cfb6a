// Names the likely cause of a leak, from where it lands and from what the model was told.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "token_xray/verdict.hpp"
#include "xray/leaks/leak_batch.hpp"

namespace xray::detail {

/// Collects the leaks of one check. A `reader` is the sequence whose loss sent the gradient.
class LeakEvidence {
 public:
  /// The loss of `reader` reached another sequence at `place`. `in_row` is the reader's own places
  /// in that row.
  void note_crossing(const Rows& rows, int reader, std::span<const int> in_row, int place);
  /// The loss of `reader` reached `source` in an earlier forward pass.
  void note_carried(int reader, int source);
  void note_padding(const Rows& rows, int place, int reader);
  /// A loss reached `ahead` of the `room` tokens that follow it in its sequence.
  void note_future(int reader, int ahead, int room);

  /// The likeliest cause comes first.
  std::vector<Cause> causes() const;
  /// Whether all these leaks could vanish under a kernel that reads the boundaries by itself.
  bool depends_on_kernel() const;
  int reach() const { return back_.reached; }

  /// As text for another process, whose `add` takes it.
  std::string packed() const;
  void add(const std::string& packed);

 private:
  /// causes() lists them in this order.
  enum class Fault {
    future,
    across_rows,
    carried,
    unmarked,
    mask_overrides,
    cache_overrides,
    mask_crosses,
    off_by_one,
    stateful_layer,
    marks_ignored,
    unseen_marks,
    later_document,
    unmasked_padding,
    padding_marked_real,
    padding_mask_ignored,
    unseen_padding,
  };
  /// The first leak that showed a fault. For padding, `source` is its id.
  struct Example {
    int reader;
    int64_t source;
  };
  /// How many tokens a leak reached, of those that lay in its direction.
  struct Extent {
    int reached = 0;
    int room = 0;
    bool is_limited() const { return reached < room; }
  };

  static Fault boundary_fault(const Rows& rows, std::span<const int> in_row, int room);
  Cause cause_of(Fault fault, const Example& example) const;

  std::map<Fault, Example> faults_;
  Extent back_;
  Extent ahead_;
  /// The start of the last reader. Its leaks are reported in a row, and it is examined only once.
  std::pair<const Rows*, int> examined_{};
};

namespace leak_cause {

// Reasons for no reading that only a leak check has.
Cause no_signal();
Cause one_sender(int sequence);
Cause one_sender_per_rank();
Cause no_mixing();
Cause too_short();
Cause detached_cache(int sequence);
Cause cut_off(int sequence);
Cause untraced();
Cause unsteady();
Cause kernel_replaced(const std::string& kernel, const Cause& found);

}  // namespace leak_cause
}  // namespace xray::detail
