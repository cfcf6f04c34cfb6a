#include "ddp/descriptor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <tuple>

namespace xray::detail {

Descriptor::Descriptor(int descriptor, const char* call)
    : descriptor_(descriptor < 0 ? -1 : fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)) {
  const int error = errno;
  if (descriptor >= 0) close(descriptor);
  if (descriptor_ < 0) throw std::system_error(error, std::generic_category(), call);
}

Descriptor::~Descriptor() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  return {Descriptor(ends[0], "socketpair"), Descriptor(ends[1], "socketpair")};
}

std::pair<Descriptor, Descriptor> pipe_ends() {
  std::array ends{-1, -1};
  std::ignore = pipe2(ends.data(), O_CLOEXEC);
  return {Descriptor(ends[0], "pipe"), Descriptor(ends[1], "pipe")};
}

bool read_available(const Descriptor& from, std::string& into) {
  std::array<char, 1 << 16> buffer;
  // A writer that never pauses must not keep the reader here.
  for (int reads = 0; reads < 64; ++reads) {
    pollfd waiting{from.get(), POLLIN, 0};
    if (poll(&waiting, 1, 0) <= 0) break;
    const ssize_t size = read(from.get(), buffer.data(), buffer.size());
    if (size <= 0) return size < 0 && errno == EINTR;
    into.append(buffer.data(), size);
  }
  return true;
}

}  // namespace xray::detail
