// Messages between a launcher and its ranks.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "xray/ranks/rank_states.hpp"

namespace xray::detail {

/// Any bytes, in order.
using Fields = std::vector<std::string>;

std::string pack(const Fields& fields);
Fields unpack(std::string_view packed);

/// A state without its output.
std::string pack_state(const RankState& state);
RankState unpack_state(std::string_view packed);

/// Owns a file descriptor, which is never one of the standard three and is closed on exec.
class Descriptor {
 public:
  /// Takes the result of the system call `call`, and throws its error if that is negative.
  Descriptor(int descriptor, const char* call);
  Descriptor(Descriptor&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~Descriptor();

  int get() const { return descriptor_; }

 private:
  int descriptor_;
};

std::pair<Descriptor, Descriptor> socket_pair();

/// Appends what can be read without waiting, up to a limit. False once the other end is closed.
bool read_available(const Descriptor& from, std::string& into);

/// One end of a socket pair.
class Channel {
 public:
  explicit Channel(Descriptor socket) : socket_(std::move(socket)) {}

  const Descriptor& socket() const { return socket_; }

  // A launcher must never wait for one rank.
  void post(const std::string& message);
  /// Sends and receives as much as is possible now. False once the other end is closed.
  bool pump();
  bool sending() const { return sent_ < outgoing_.size(); }
  std::optional<std::string> take();

  // A rank waits for its launcher, and ends if that is gone.
  void send(const std::string& message);
  std::string receive();

 private:
  void wait_and_pump();

  Descriptor socket_;
  std::string incoming_;
  std::string outgoing_;
  size_t sent_ = 0;
};

}  // namespace xray::detail
