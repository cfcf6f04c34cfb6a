#include "ddp/launch.hpp"

#include <unistd.h>

#include <atomic>
#include <map>
#include <mutex>
#include <set>

#include "ddp/local_ranks.hpp"
#include "ddp/serve.hpp"
#include "ddp/torchrun.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

/// What a rank is told. A call is named by its scope (a test, or the name of a SharedRanks), its
/// place and arguments, and the number of equal calls before it in that scope.
struct Job {
  std::string call;
  std::string description;
  std::string shared_name;
  std::string store_prefix;
  bool on_main_thread = true;
  /// The outcome of each call that has returned.
  std::map<std::string, std::string> history;

  std::string packed() const {
    Fields fields{call, description, shared_name, store_prefix, on_main_thread ? "main" : ""};
    for (const auto& [name, outcome] : history) fields.insert(fields.end(), {name, outcome});
    return pack(fields);
  }

  static Job from(const std::string& packed) {
    Fields fields = unpack(packed);
    Job job{fields[0], fields[1], fields[2], fields[3], !fields[4].empty()};
    for (size_t i = 5; i < fields.size(); i += 2) job.history[fields[i]] = std::move(fields[i + 1]);
    return job;
  }
};

/// This process's calls of run_on_ranks.
struct CallLog {
  std::mutex mutex;
  std::map<std::string, int> counts;
  std::set<std::string> in_flight;
  std::map<std::string, std::string> history;
  int launches = 0;
};

CallLog& call_log() {
  static CallLog instance;
  return instance;
}

/// In a rank, its current job.
Job& own_job() {
  static Job job = Job::from(launcher_link()->next_job());
  return job;
}

thread_local std::optional<TestPlace> shared_scope;

void enter_shared_scope(const std::string& name) {
  static std::atomic<int64_t> entries = 0;
  shared_scope = TestPlace{.name = name, .started = ++entries};
}

/// Thrown in a rank of a SharedRanks, to return to the constructor and wait for the next job.
struct JobDone {};

bool on_main_thread() { return gettid() == getpid(); }

std::optional<TestPlace> current_test() { return test_place ? test_place() : std::nullopt; }

std::vector<std::string> test_arguments() {
  const auto test = current_test();
  if (!test) return {};
  std::vector<std::string> arguments{"--gtest_repeat=1",
                                     "--gtest_output=",
                                     "--gtest_stream_result_to=",
                                     "--gtest_break_on_failure=0",
                                     "--gtest_throw_on_failure=0",
                                     "--gtest_color=no",
                                     "--gtest_brief=1"};
  if (!test->filter.empty()) arguments.push_back("--gtest_filter=" + test->filter);
  return arguments;
}

/// An outcome is the results, or a failure after an empty first field.
std::vector<std::string> unpack_outcome(const std::string& outcome) {
  const Fields fields = unpack(outcome);
  if (!fields[0].empty()) return unpack(fields[0]);
  throw RankFailure(fields[1], static_cast<RankFailure::Kind>(std::stoi(fields[2])),
                    std::stoi(fields[3]), fields[4]);
}

/// One call of run_on_ranks, for as long as it lasts.
class Call {
 public:
  Call(const Launch& launch, int world)
      : launch_(launch),
        world_(world),
        description_(text(launch.operation, " on ", world, " ranks at ", launch.place.file_name(),
                          ":", launch.place.line())) {
    const TestPlace scope = shared_scope.value_or(current_test().value_or(TestPlace{}));
    signature_ = pack({scope.name, description_, text(launch.place.column()), launch.identity});
    const std::lock_guard lock(call_log().mutex);
    require(call_log().in_flight.insert(signature_).second, launch.operation,
            ": another thread is making this very call, and a rank could not tell the two apart. "
            "Make them one after the other, or give each its own seed.");
    name_ = text(signature_, call_log().counts[text(signature_, scope.started)]++);
  }

  ~Call() {
    const std::lock_guard lock(call_log().mutex);
    call_log().in_flight.erase(signature_);
  }

  std::vector<std::string> in_launcher() const {
    thread_local std::optional<LocalRanks> shared;
    std::optional<LocalRanks> own;
    std::optional<LocalRanks>& ranks = shared_scope ? shared : own;
    if (!ranks) ranks.emplace();
    std::string outcome;
    try {
      outcome = pack({pack(ranks->run(launch_.rules(world_), test_arguments(), packed_job()))});
    } catch (const RankFailure& failure) {
      outcome = pack({"", failure.what(), text(static_cast<int>(failure.kind())),
                      text(failure.rank()), failure.output()});
    }
    const std::lock_guard lock(call_log().mutex);
    return unpack_outcome(call_log().history[name_] = std::move(outcome));
  }

  std::vector<std::string> in_rank(const RankFunction& function) const {
    const Job& job = own_job();
    if (name_ == job.call) {
      serve(launch_, world_, job.store_prefix, function);
      if (shared_scope) throw JobDone{};
    } else if (const auto earlier = job.history.find(name_); earlier != job.history.end()) {
      return unpack_outcome(earlier->second);
    } else if (job.on_main_thread && on_main_thread()) {
      launcher_link()->report(
          {RankState::Phase::threw, 0,
           text("it was to run ", job.description,
                ", but came to another call, or the same with other arguments: ", description_,
                ". A rank is this program started again, so the code before the call must do the "
                "same each time, without random numbers or state from other tests.")});
    }
    // Nothing after the call may run here. Another thread may yet come to the right one.
    for (;;) pause();
  }

 private:
  std::string packed_job() const {
    const std::lock_guard lock(call_log().mutex);
    return Job{name_,
               description_,
               shared_scope ? shared_scope->name : "",
               text(++call_log().launches),
               on_main_thread(),
               call_log().history}
        .packed();
  }

  const Launch& launch_;
  int world_;
  std::string description_;
  std::string signature_;
  std::string name_;
};

}  // namespace

std::vector<std::string> run_on_ranks(const Launch& launch, const RankFunction& function) {
  const Ranks& ranks = launch.ranks;
  require(!in_step(), launch.operation,
          ": a step that runs on ranks cannot start ranks of its own.");
  require_timeout(launch.operation, ranks.timeout.count());
  const std::optional<Torchrun> torchrun =
      shared_scope || launcher_link() != nullptr ? std::nullopt : find_torchrun(launch.operation);
  const int fallback = torchrun ? torchrun->world : 2;
  const int world = ranks.world.value_or(ranks.split.empty() ? fallback : ranks.split.size());
  require(ranks.split.empty() || ranks.split.size() == world, launch.operation,
          ": the split lists ", ranks.split.size(), " ranks, but the world size is ", world, ".");
  if (torchrun && world >= 1) return run_under_torchrun(*torchrun, launch, world, function);

  require_world(launch.operation, world);
  const Call call(launch, world);
  return launcher_link() == nullptr ? call.in_launcher() : call.in_rank(function);
}

SharedRanks::SharedRanks(const std::string& name,
                         const std::function<void(const std::string&)>& rerun) {
  while (launcher_link() != nullptr && !own_job().shared_name.empty()) {
    enter_shared_scope(own_job().shared_name);
    try {
      rerun(own_job().shared_name);
      _exit(EXIT_SUCCESS);
    } catch (const JobDone&) {
      own_job() = Job::from(launcher_link()->next_job());
    }
  }
  enter_shared_scope(name);
}

SharedRanks::~SharedRanks() { shared_scope.reset(); }

}  // namespace xray::detail
