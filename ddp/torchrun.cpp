#include "ddp/torchrun.hpp"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <charconv>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "ddp/descriptor.hpp"
#include "ddp/gloo.hpp"
#include "ddp/serve.hpp"
#include "xray/ranks/exchange.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int number(const std::string& operation, const char* name, int least, int most) {
  const std::string value = variable(name);
  int parsed = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), parsed);
  require(error == std::errc() && *end == '\0' && parsed >= least && parsed <= most, operation,
          ": ", name, " must be a number from ", least, " to ", most, ", but is \"", value, "\".");
  return parsed;
}

bool master_is_loopback(const Torchrun& job) {
  return job.host == "localhost" || job.host.starts_with("127.");
}

/// A socket for TCPStore, whose own would listen on every interface. Nothing if the port is taken,
/// perhaps by a store of the program's own, which TCPStore then shares.
std::optional<int> loopback_socket(const Torchrun& job) {
  const Descriptor listener(socket(AF_INET, SOCK_STREAM, 0), "socket");
  const int on = 1;
  setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(job.port)};
  inet_pton(AF_INET, job.host == "localhost" ? "127.0.0.1" : job.host.c_str(), &address.sin_addr);
  if (bind(listener.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0) return {};
  return dup(listener.get());
}

c10::intrusive_ptr<c10d::TCPStore> connect(const Torchrun& job, double timeout) {
  c10d::TCPStoreOptions options;
  options.port = job.port;
  options.isServer = job.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  options.waitWorkers = false;
  options.multiTenant = true;
  options.timeout = std::chrono::milliseconds(static_cast<int64_t>(1000 * timeout));
  if (options.isServer && master_is_loopback(job)) options.masterListenFd = loopback_socket(job);
  return c10::make_intrusive<c10d::TCPStore>(job.host, options);
}

Store as_store(c10d::Store& store) {
  const auto reach = [](const auto& request) {
    try {
      return request();
    } catch (const c10::DistError& error) {
      throw StoreLost(error.what_without_backtrace());
    }
  };
  return {[=, &store](const std::string& key, const std::string& value) {
            reach([&] { store.set(key, value); });
          },
          [=, &store](const std::string& key) {
            return reach([&] {
              return store.check({key}) ? std::optional(store.get_to_str(key)) : std::nullopt;
            });
          }};
}

}  // namespace

std::optional<Torchrun> find_torchrun(const std::string& operation) {
  for (const char* name : {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}) {
    if (variable(name).empty()) return std::nullopt;
  }
  const int world = number(operation, "WORLD_SIZE", 1, 1 << 20);
  if (world == 1) return std::nullopt;
  return Torchrun{number(operation, "RANK", 0, world - 1), world, variable("MASTER_ADDR"),
                  number(operation, "MASTER_PORT", 1, 65535)};
}

std::vector<std::string> run_under_torchrun(const Torchrun& job, const Launch& launch, int world,
                                            const RankFunction& function) {
  require(world <= job.world, launch.operation, ": the world size is ", world,
          ", but torchrun started only ", job.world, " ranks (WORLD_SIZE). Start more.");
  static std::mutex one_at_a_time;
  const std::unique_lock lock(one_at_a_time, std::try_to_lock);
  require(lock.owns_lock(), launch.operation,
          ": under torchrun, every rank must make these calls in one order, so not from two "
          "threads at once.");
  const RunRules rules = launch.rules(world);
  try {
    static const auto store = connect(job, rules.time_to_start());
    RankExchange exchange{as_store(*store), next_key_prefix("c++"), rules, job.rank, job.world};
    exchange.arrive();
    if (job.rank >= world) return exchange.finish({RankState::Phase::finished});
    const bool one_machine =
        master_is_loopback(job) || variable("LOCAL_WORLD_SIZE") == variable("WORLD_SIZE");
    std::optional<Rank> rank(std::in_place,
                             join_group(*store, {exchange.prefix + "/gloo", job.rank, world,
                                                 rules.timeout, one_machine}),
                             job.rank, world, launch.ranks.split);
    return exchange.finish(attempt(function, *rank), [&] { rank.reset(); });
  } catch (const c10::DistNetworkError&) {
    throw store_failure(rules, text(job.host, ":", job.port, ": ", current_exception_text()));
  }
}

}  // namespace xray::detail
