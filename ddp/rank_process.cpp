#include "ddp/rank_process.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/process/v2/environment.hpp>
#include <boost/process/v2/process.hpp>
#include <boost/process/v2/stdio.hpp>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

namespace bp = boost::process::v2;

/// Holds the launcher's process id, the rank's index and its two descriptors.
constexpr const char* kMarker = "TOKEN_XRAY_RANK";

/// With these a rank would skip its test, or write over the launcher's files.
constexpr std::array<std::string_view, 7> kWithheld{kMarker,
                                                    "GTEST_SHARD_INDEX",
                                                    "GTEST_TOTAL_SHARDS",
                                                    "GTEST_SHARD_STATUS_FILE",
                                                    "XML_OUTPUT_FILE",
                                                    "TEST_PREMATURE_EXIT_FILE",
                                                    "TOKEN_XRAY_REPORT_DIR"};

/// A rank repeats any change of folder, so it must start where this program did.
const std::string kFirstFolder = [] {
  std::error_code no_folder;
  return std::filesystem::current_path(no_folder).string();
}();

std::vector<std::string> own_arguments() {
  std::ifstream file("/proc/self/cmdline");
  std::vector<std::string> arguments;
  for (std::string argument; std::getline(file, argument, '\0');) arguments.push_back(argument);
  return arguments;
}

std::vector<std::string> rank_environment(const std::string& marker) {
  std::vector<std::string> entries{text(kMarker, "=", marker)};
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string_view entry = *each;
    if (std::ranges::count(kWithheld, entry.substr(0, entry.find('='))) == 0) {
      entries.emplace_back(entry);
    }
  }
  if (std::getenv("OMP_NUM_THREADS") == nullptr) entries.emplace_back("OMP_NUM_THREADS=1");
  return entries;
}

/// An initialiser for Boost.Process.
struct AsRank {
  std::array<int, 2> inherited;
  pid_t launcher = getpid();

  bp::error_code on_setup(bp::posix::default_launcher& boost_launcher, const bp::filesystem::path&,
                          const char* const*) const {
    for (const int descriptor : inherited) boost_launcher.fd_whitelist.push_back(descriptor);
    return {};
  }

  bp::error_code on_exec_setup(bp::posix::default_launcher&, const bp::filesystem::path&,
                               const char* const*) const {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != launcher) _exit(EXIT_FAILURE);
    setpgid(0, 0);
    for (const int descriptor : inherited) fcntl(descriptor, F_SETFD, 0);
    if (!kFirstFolder.empty() && chdir(kFirstFolder.c_str()) != 0) {
      return {errno, bp::system_category()};
    }
    return {};
  }
};

std::pair<Descriptor, Descriptor> output_pipe() {
  std::array ends{-1, -1};
  std::ignore = pipe2(ends.data(), O_CLOEXEC);
  return {Descriptor(ends[0], "pipe"), Descriptor(ends[1], "pipe")};
}

}  // namespace

struct RankProcess::State {
  Channel channel;
  Descriptor output;
  boost::asio::io_context context{1};
  std::optional<bp::process> process{};

  /// Looks without reaping, so that the id stays the rank's own until its group has been killed.
  std::optional<siginfo_t> change(int kind) const {
    siginfo_t info{};
    // A program that ignores SIGCHLD learns only that its child is gone.
    const bool gone = waitid(P_PID, process->id(), &info, kind | WNOHANG | WNOWAIT) != 0;
    return gone || info.si_pid != 0 ? std::optional(info) : std::nullopt;
  }
};

RankProcess::RankProcess(int index, const Descriptor& store,
                         const std::vector<std::string>& more_arguments) {
  auto [ours, theirs] = socket_pair();
  auto [reader, writer] = output_pipe();
  state_.reset(new State{Channel(std::move(ours)), std::move(reader)});

  std::vector<std::string> arguments = own_arguments();
  arguments.insert(arguments.end(), more_arguments.begin(), more_arguments.end());
  std::vector<const char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](const auto& each) { return each.c_str(); });
  const std::vector<std::string> environment =
      rank_environment(text(getpid(), " ", index, " ", theirs.get(), " ", store.get()));

  state_->process.emplace(bp::posix::default_launcher()(
      state_->context, "/proc/self/exe", argv.data(), bp::process_environment(environment),
      bp::process_stdio{nullptr, writer.get(), writer.get()}, AsRank{{theirs.get(), store.get()}}));
}

RankProcess::~RankProcess() {
  kill();
  bp::error_code already_reaped;
  state_->process->wait(already_reaped);
}

Channel& RankProcess::channel() { return state_->channel; }

const Descriptor& RankProcess::output() const { return state_->output; }

std::optional<int> RankProcess::ended() const {
  const auto info = state_->change(WEXITED);
  if (!info) return std::nullopt;
  return info->si_code == CLD_EXITED ? info->si_status : -info->si_status;
}

bool RankProcess::stopped() const {
  const auto info = state_->change(WSTOPPED);
  return info && info->si_code == CLD_STOPPED;
}

void RankProcess::kill() const { ::kill(-state_->process->id(), SIGKILL); }

Inheritance* inheritance() {
  static Inheritance* const inherited = []() -> Inheritance* {
    const char* marker = std::getenv(kMarker);
    std::istringstream in(marker == nullptr ? "" : marker);
    in.imbue(std::locale::classic());
    pid_t launcher = 0;
    int index = 0;
    int channel = 0;
    int store = 0;
    // A program that a rank starts sees the same variable.
    if (!(in >> launcher >> index >> channel >> store) || launcher != getppid()) return nullptr;
    return new Inheritance{index, Channel(Descriptor(channel, kMarker)),
                           Descriptor(store, kMarker)};
  }();
  return inherited;
}

}  // namespace xray::detail
