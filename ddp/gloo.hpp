// Process groups on Gloo. This header needs none of LibTorch's.
#pragma once

#include <memory>
#include <string>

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
  /// If false, torch.distributed chooses the network interface, by GLOO_SOCKET_IFNAME if it is set.
  bool loopback = true;
};

/// Returns once all ranks are connected. The store must be owned by an intrusive_ptr.
std::shared_ptr<Group> join_group(c10d::Store& store, const Membership& membership);

/// The same on loopback, with a file as the store.
std::shared_ptr<Group> join_local_group(const std::string& file, const Membership& membership);

/// The message of the exception being handled, without LibTorch's stack trace.
std::string current_exception_text();

}  // namespace xray::detail
