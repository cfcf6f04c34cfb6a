#include "ddp/gloo.hpp"

#include <atomic>
#include <chrono>
#include <string>
#include <vector>

// LibTorch exports Gloo's code but ships none of its headers, and has no factory for this backend.
// These declarations are enough to parse the ProcessGroupGloo.hpp of the release that
// cmake/libtorch.cmake asks for. They are not the real definitions, so nothing here may use them,
// and only a c10d::ProcessGroup leaves this file.
#if !__has_include(<gloo/allreduce.h>)
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds);
};
namespace transport {
class Device;
class UnboundBuffer {};
}  // namespace transport
namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&, const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo
#endif

#include <torch/types.h>

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "ddp/launch.hpp"

namespace xray {
namespace detail {

using Gloo = c10d::ProcessGroupGloo;

/// A hook replaces any other of the same id, so this is one that a step will not choose.
constexpr int64_t kCountingHook = -0x78726179;

struct Group {
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  /// The group's hook counts here, and may outlive this object.
  std::shared_ptr<std::atomic<int64_t>> calls;
};

std::shared_ptr<Group> join_group(c10d::Store& store, const Membership& membership) {
  const auto timeout = std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(membership.timeout));
  const auto own_keys = c10::make_intrusive<c10d::PrefixStore>(
      membership.prefix, c10::intrusive_ptr<c10d::Store>::reclaim_copy(&store));
  const auto options =
      membership.loopback ? Gloo::Options::create(timeout) : Gloo::Options::create_default(timeout);
  if (membership.loopback) options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));

  const auto backend =
      c10::make_intrusive<Gloo>(own_keys, membership.rank, membership.world, options);
  const auto group =
      c10::make_intrusive<c10d::ProcessGroup>(own_keys, membership.rank, membership.world);
  group->setDefaultBackend(c10d::ProcessGroup::BackendType::GLOO);
  for (const auto device : {c10::kCPU, c10::kCUDA}) {
    group->setBackend(device, c10d::ProcessGroup::BackendType::GLOO, backend);
  }
  // The group's own sequence number also counts sends and receives, which may differ between ranks.
  const auto calls = std::make_shared<std::atomic<int64_t>>(0);
  group->registerPreHook(kCountingHook, [calls](const c10d::PreHookArgs& call) {
    if (call.name != c10d::HookOpName::SEND && call.name != c10d::HookOpName::RECV) ++*calls;
  });
  return std::make_shared<Group>(Group{group, calls});
}

std::shared_ptr<Group> join_local_group(const std::string& file, const Membership& membership) {
  return join_group(*c10::make_intrusive<c10d::FileStore>(file, -1), membership);
}

int64_t collective_calls(const Rank& rank) { return *rank.state().calls; }

std::string current_exception_text() {
  try {
    throw;
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "something that is not a std::exception.";
  }
}

}  // namespace detail

c10d::ProcessGroup& Rank::group() const { return *group_->group; }

double Rank::sum(double value) const {
  std::vector<torch::Tensor> values{torch::full({1}, value, torch::kFloat64)};
  group().allreduce(values)->wait();
  return values[0].item<double>();
}

}  // namespace xray
