#pragma once

#include <string>
#include <utility>

namespace xray::detail {

/// Owns a file descriptor, which is never one of the standard three and is closed on exec.
class Descriptor {
 public:
  /// Takes the result of the system call `call`, and throws its error if that is negative.
  Descriptor(int descriptor, const char* call);
  Descriptor(Descriptor&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~Descriptor();

  int get() const { return descriptor_; }
  /// A name under which this process can open the same file again.
  std::string path() const { return "/proc/self/fd/" + std::to_string(descriptor_); }

 private:
  int descriptor_;
};

std::pair<Descriptor, Descriptor> socket_pair();
/// The end to read from comes first.
std::pair<Descriptor, Descriptor> pipe_ends();

/// Appends what can be read without waiting, up to a limit. False once the other end is closed.
bool read_available(const Descriptor& from, std::string& into);

}  // namespace xray::detail
