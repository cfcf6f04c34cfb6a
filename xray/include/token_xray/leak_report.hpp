#pragma once

#include <filesystem>
#include <iosfwd>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "token_xray/verdict.hpp"

namespace xray {

namespace detail {
struct LeakReading;
}

/// Where each sequence's loss sent its gradient. Every size is a gradient norm over the norm that
/// reached the sequence itself, so right code gives exactly 0. Without a reading, all are NaN.
class LeakReport {
 public:
  explicit LeakReport(std::shared_ptr<const detail::LeakReading> reading);

  const std::vector<int>& lengths() const;
  /// [i][j]: from sequence i's loss into sequence j, declared or not. The diagonal is 1, or 0 for a
  /// sequence that sent no gradient.
  const std::vector<std::vector<double>>& matrix() const;
  /// Per sequence: from its loss into its own later tokens, and into padding.
  const std::vector<double>& future() const;
  const std::vector<double>& padding() const;
  /// The largest leak of the three kinds, leaving out what was declared.
  double max_leak() const;

  /// How many tokens before its own start a sequence's loss reaches, at most, undeclared.
  int reach() const;
  /// [t][u]: from the loss at token t into token u, with the tokens counted sequence after
  /// sequence. Empty unless it was asked for.
  const std::vector<std::vector<double>>& token_map() const;
  /// The packed sequences whose position ids go on from the sequence before.
  const std::vector<int>& unrestarted_positions() const;
  /// The most extra backward passes that the check sent through any one forward pass.
  int passes() const;

  /// The matrix as text. Of many sequences it shows those that leak most.
  std::string table() const;

  /// Versioned JSON, which every later release opens. Bad JSON throws std::invalid_argument.
  std::string to_json() const;
  static LeakReport from_json(std::string_view json);
  /// Writes the file whole or not at all.
  void save(const std::filesystem::path& path) const;
  static LeakReport load(const std::filesystem::path& path);

  /// For the library's own use.
  const detail::LeakReading& reading() const { return *reading_; }

 private:
  std::shared_ptr<const detail::LeakReading> reading_;
};

/// One line: the size of the batch and the largest leak.
std::ostream& operator<<(std::ostream& out, const LeakReport& report);

/// Passes only if max_leak() is exactly 0, which it gives as the verdict's max_deviation.
Verdict check_no_leak(const LeakReport& report);

}  // namespace xray
