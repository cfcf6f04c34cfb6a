#include "ddp/channel.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdlib>
#include <system_error>

namespace xray::detail {
namespace {

/// Takes the first field off, if all of it is there. A field is its size, a colon and its bytes.
std::optional<std::string> take_field(std::string_view& packed) {
  const size_t colon = packed.find(':');
  if (colon == std::string_view::npos) return std::nullopt;
  size_t size = 0;
  const std::string_view digits = packed.substr(0, colon);
  std::from_chars(digits.data(), digits.data() + digits.size(), size);
  if (packed.size() - colon - 1 < size) return std::nullopt;
  std::string field(packed.substr(colon + 1, size));
  packed.remove_prefix(colon + 1 + size);
  return field;
}

}  // namespace

std::string pack(const Fields& fields) {
  std::string packed;
  for (const auto& field : fields) packed.append(std::to_string(field.size()) + ":").append(field);
  return packed;
}

Fields unpack(std::string_view packed) {
  Fields fields;
  while (auto field = take_field(packed)) fields.push_back(std::move(*field));
  return fields;
}

std::string pack_state(const RankState& state) {
  return pack(
      {std::to_string(static_cast<int>(state.phase)), std::to_string(state.calls), state.detail});
}

RankState unpack_state(std::string_view packed) {
  Fields fields = unpack(packed);
  return {static_cast<RankState::Phase>(std::stoi(fields.at(0))), std::stoll(fields.at(1)),
          std::move(fields.at(2))};
}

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

void Channel::post(const std::string& message) {
  outgoing_.erase(0, std::exchange(sent_, 0));
  outgoing_ += pack({message});
}

bool Channel::pump() {
  while (sending()) {
    const ssize_t size = ::send(socket_.get(), outgoing_.data() + sent_, outgoing_.size() - sent_,
                                MSG_DONTWAIT | MSG_NOSIGNAL);
    if (size < 0) break;
    sent_ += size;
  }
  return read_available(socket_, incoming_);
}

std::optional<std::string> Channel::take() {
  std::string_view rest = incoming_;
  auto message = take_field(rest);
  incoming_.erase(0, incoming_.size() - rest.size());
  return message;
}

void Channel::wait_and_pump() {
  pollfd waiting{socket_.get(), static_cast<short>(POLLIN | (sending() ? POLLOUT : 0)), 0};
  poll(&waiting, 1, -1);
  if (!pump()) _exit(EXIT_FAILURE);
}

void Channel::send(const std::string& message) {
  post(message);
  while (sending()) wait_and_pump();
}

std::string Channel::receive() {
  for (;; wait_and_pump()) {
    if (auto message = take()) return std::move(*message);
  }
}

}  // namespace xray::detail
