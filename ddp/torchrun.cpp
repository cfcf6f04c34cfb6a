#include "ddp/torchrun.hpp"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

#include <charconv>
#include <thread>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "ddp/gloo.hpp"
#include "ddp/serve.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

using Phase = RankState::Phase;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kPoll{10};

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

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

bool master_is_loopback(const Torchrun& job) {
  return job.host == "localhost" || job.host.starts_with("127.");
}

bool hosts_store(const Torchrun& job) {
  return job.rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
}

/// TCPStore would listen on every interface. Nothing if the port is taken, perhaps by a store of
/// the program's own, which TCPStore then shares.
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
  options.isServer = hosts_store(job);
  options.waitWorkers = false;
  options.multiTenant = true;
  options.timeout = std::chrono::milliseconds(static_cast<int64_t>(1000 * timeout));
  if (options.isServer && master_is_loopback(job)) options.masterListenFd = loopback_socket(job);
  return c10::make_intrusive<c10d::TCPStore>(job.host, options);
}

/// One launch's keys in the job's store. States do not travel in collectives, which could pair up
/// with those of a step that is out of step.
class Board {
 public:
  Board(c10d::Store& store, std::string prefix, std::string operation)
      : store_(store), prefix_(std::move(prefix)), operation_(std::move(operation)) {}

  void post(const std::string& topic, int rank, const RankState& state) {
    store_.set(key(topic, rank), pack_state(state));
  }

  /// Waits until `world` ranks have posted that they are finished, and throws if one will not.
  std::vector<RankState> collect(const std::string& topic, int world, Phase unheard, double allowed,
                                 Clock::time_point start = Clock::now()) {
    std::vector<RankState> states(world, RankState{unheard});
    std::optional<Clock::time_point> peer_lost;
    for (;; std::this_thread::sleep_for(kPoll)) {
      for (int r = 0; r < world; ++r) {
        if (states[r].phase == unheard && store_.check({key(topic, r)})) {
          states[r] = unpack_state(store_.get_to_str(key(topic, r)));
        }
      }
      if (!peer_lost && std::ranges::any_of(states, lost_a_peer)) peer_lost = Clock::now();
      Watch watch{operation_};
      if (peer_lost ? seconds_since(*peer_lost) > kGraceSeconds : seconds_since(start) > allowed) {
        watch.waited = allowed;
      }
      if (const auto failure = blame(states, watch)) throw RankFailure(*failure);
      if (std::ranges::count(states, Phase::finished, &RankState::phase) == world) return states;
    }
  }

  /// The store ends with the rank that hosts it, so that one leaves last.
  void leave(const Torchrun& job, double patience) {
    store_.add(key("left", 0), 1);
    const Clock::time_point start = Clock::now();
    while (hosts_store(job) && store_.add(key("left", 0), 0) < job.world &&
           seconds_since(start) < patience) {
      std::this_thread::sleep_for(kPoll);
    }
  }

 private:
  std::string key(const std::string& topic, int rank) const {
    return text(prefix_, "/", topic, "/", rank);
  }

  c10d::Store& store_;
  std::string prefix_;
  std::string operation_;
};

std::vector<std::string> take_part(c10d::Store& store, const Torchrun& job, const Launch& launch,
                                   int world, const RankFunction& function) {
  static int launches = 0;
  const std::string prefix =
      text("token-xray/", variable("TORCHELASTIC_RESTART_COUNT"), "/", ++launches);
  const double timeout = launch.ranks.timeout.count();
  Board board(store, prefix, launch.operation);
  std::optional<Rank> rank;
  try {
    board.post("arrived", job.rank, {Phase::finished});
    board.collect("arrived", world, Phase::starting, std::max(timeout, launch.startup));
    const Clock::time_point start = Clock::now();
    if (job.rank < world) {
      const bool one_machine =
          master_is_loopback(job) || variable("LOCAL_WORLD_SIZE") == variable("WORLD_SIZE");
      rank.emplace(join_group(store, {prefix, job.rank, world, timeout, one_machine}), job.rank,
                   world, launch.ranks.split);
      board.post("state", job.rank, attempt(function, *rank));
    }
    std::vector<std::string> results;
    for (auto& state :
         board.collect("state", world, Phase::silent, timeout + kGraceSeconds, start)) {
      results.push_back(std::move(state.detail));
    }
    board.leave(job, timeout);
    return results;
  } catch (const RankFailure&) {
    // Closing the connections frees the ranks that wait for this one.
    rank.reset();
    board.leave(job, kGraceSeconds);
    throw;
  }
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
  try {
    static const auto store = connect(job, std::max(launch.ranks.timeout.count(), launch.startup));
    return take_part(*store, job, launch, world, function);
  } catch (const c10::DistNetworkError&) {
    throw RankFailure(text(launch.operation, ": rank 0 of ", job.world, " gave no answer at ",
                           job.host, ":", job.port, ": ", current_exception_text()),
                      RankFailure::Kind::died, 0, "");
  }
}

}  // namespace xray::detail
