#pragma once

#include <memory>
#include <stdexcept>
#include <string>

namespace xray {

/// A run on several ranks that did not finish. The message names the rank, gives the state of all
/// ranks and ends with that rank's output.
class RankFailure : public std::runtime_error {
 public:
  enum class Kind {
    threw,
    died,  ///< crashed, was killed, or exited
    timed_out,
    out_of_step  ///< finished while another rank had made more collective calls
  };

  RankFailure(const std::string& message, Kind kind, int rank, const std::string& output)
      : std::runtime_error(message),
        kind_(kind),
        rank_(rank),
        output_(std::make_shared<const std::string>(output)) {}

  Kind kind() const { return kind_; }
  int rank() const { return rank_; }
  /// The end of what that rank printed. Empty under torchrun, which keeps the output itself.
  const std::string& output() const { return *output_; }

 private:
  Kind kind_;
  int rank_;
  std::shared_ptr<const std::string> output_;
};

}  // namespace xray
