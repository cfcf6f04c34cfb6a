// Process groups on Gloo, for sources that do without LibTorch's headers too.
#pragma once

#include <memory>
#include <string>

#include "ddp/channel.hpp"

namespace c10d {
class Store;
}

namespace xray::detail {

struct Group;

struct Membership {
  /// Sets this group's keys apart in the store.
  std::string prefix;
  int rank;
  int world;
  /// Seconds, for connecting and for each collective.
  double timeout;
  /// If not, the interface is torch.distributed's choice, which GLOO_SOCKET_IFNAME sets.
  bool loopback = true;
};

/// Returns once all ranks are connected. The store must be owned by an intrusive_ptr.
std::shared_ptr<Group> join_group(c10d::Store& store, const Membership& membership);

/// The same on loopback, with an open file as the store.
std::shared_ptr<Group> join_local_group(const Descriptor& file, const Membership& membership);

/// The message of the exception being handled, without LibTorch's stack trace.
std::string current_exception_text();

}  // namespace xray::detail
