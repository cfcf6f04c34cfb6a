// One leak check of one run of a step. A front end reports each forward pass, and each signal that
// the user's backward pass brings to a final hidden state. The step runs only once, so it may
// shuffle, accumulate or update as it likes.
#pragma once

#include <deque>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "xray/leaks/leak_search.hpp"

namespace xray::detail {

/// Calls must not overlap.
class LeakRecorder {
 public:
  /// Checks the request, naming `operation` in any error.
  LeakRecorder(std::string_view operation, LeakRequest request);

  const LeakBatch& batch() const { return batch_; }

  /// The model embedded these rows of `length` ids. Returns the number of this forward pass.
  int embedded(std::vector<int64_t> ids, int length);
  /// What else that pass was given. Marks of another size than the ids are left out.
  void mark(int forward, Marks marks);

  /// `signal` has the norm of the gradient at each place of that pass's final hidden state.
  /// `forward` is kNobody for a hidden state that belongs to no embedded ids.
  void backward(int forward, const std::vector<double>& signal, const GatedPass& pass);

  /// Something about the measurement that limits what it shows.
  void note(std::string note) { notes_.push_back(std::move(note)); }
  /// A fault that this measurement cannot show, whatever the step does.
  void add_blind_spot(std::string spot) { blind_spots_.push_back(std::move(spot)); }
  /// The user's attention kernel could not run, and a plain one took its place.
  void replace_kernel(std::string name) { replaced_kernel_ = std::move(name); }

  /// `versions` names the libraries that ran the step.
  LeakReport finish(const std::map<std::string, std::string>& versions = {}) const;

 private:
  void inspect(const Rows& rows);
  std::vector<std::string> blind_spots() const;

  LeakBatch batch_;
  std::deque<Rows> forwards_;
  LeakTally tally_;
  std::optional<Cause> spoiled_;
  std::vector<std::string> notes_;
  std::vector<std::string> blind_spots_;
  std::string replaced_kernel_;
  std::set<int> unrestarted_;
  std::set<int64_t> inferred_bos_;
  bool packed_ = false;
  bool padded_ = false;
};

}  // namespace xray::detail
