#include "xray/oom/oom_ranks.hpp"

#include <chrono>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "xray/oom/oom_causes.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/support/require.hpp"

namespace xray {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(OomFault, kind, value, rank, description)

namespace detail {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SweptPass, sequences, positions, first_allocation,
                                   first_in_backward, failed, inherits_gradient)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FaultLog, passes, allocations, peak, faults, endless)

namespace {

using nlohmann::json;

/// Starts the line with which a rank announces each run. A rank that crashes leaves nothing else.
constexpr std::string_view kAnnouncement = "token-xray sweep: ";
constexpr std::string_view kOutOfStep = "collective calls do not match: ";
/// Gloo aborts with this when ranks reduce tensors of different sizes.
constexpr std::string_view kSizesDiffer = "gloo::EnforceNotMet";

/// Posts this rank's number of collective calls, also while it is waiting inside one.
class CallCounter {
 public:
  explicit CallCounter(const SweepRank& rank)
      : posting_(std::async(std::launch::async, [&rank, stop = stop_.get_future()] {
          while (stop.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout) {
            rank.post(text("calls/", rank.index), text(rank.collective_calls()));
          }
        })) {}
  ~CallCounter() { stop_.set_value(); }

 private:
  std::promise<void> stop_;
  std::future<void> posting_;
};

/// Waits for what the other rank posts after run `number`.
json outcome_of(int other, int number, const SweepRank& rank) {
  const int64_t own = rank.collective_calls();
  const auto match = [&](bool holds, int64_t calls) {
    if (holds) return;
    throw std::runtime_error(text(kOutOfStep, "rank ", other, " has begun ", std::abs(calls - own),
                                  calls > own ? " more" : " fewer", " than rank ", rank.index,
                                  ", which has finished the step."));
  };
  for (;; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    // Read first: once the other has posted this run, its count may belong to the next.
    const int64_t calls = std::stoll(rank.read(text("calls/", other)).value_or("0"));
    if (const auto posted = rank.read(text("run/", number, "/", other))) {
      json outcome = json::parse(*posted);
      match(outcome["calls"] == own, outcome["calls"]);
      return outcome;
    }
    match(calls <= own, calls);
  }
}

FaultRun run_in_step(std::string_view operation, const FaultPlan& plan, int number,
                     const SweepRank& rank) {
  const std::string announcement = text(kAnnouncement, json(plan.fault).dump(), "\n");
  std::cerr << announcement;
  try {
    Injector injector(plan.fault.rank == rank.index ? plan : FaultPlan{});
    const std::string reading = rank.run(injector);
    const json own{{"calls", rank.collective_calls()}, {"log", injector.log()}};
    rank.post(text("reading/", number, "/", rank.index), reading);
    rank.post(text("run/", number, "/", rank.index), own.dump());

    FaultRun run;
    std::vector<std::string> readings;
    for (int other = 0; other < rank.world; ++other) {
      const json outcome = outcome_of(other, number, rank);
      if (other == plan.fault.rank) run.log = outcome["log"];
      readings.push_back(*rank.read(text("reading/", number, "/", other)));
    }
    run.report = merge_ranks(operation, readings);
    return run;
  } catch (const std::exception& error) {
    // Under torchrun, only the error's text reaches the other ranks.
    throw std::runtime_error(text(error.what(), "\n", announcement));
  }
}

}  // namespace

std::string sweep_on_rank(std::string_view operation, const OomOptions& options,
                          const SweepRank& rank) {
  const CallCounter counter(rank);
  int runs = 0;
  OomReport sweep;
  try {
    sweep = sweep_faults(operation, options, rank.world, [&](const FaultPlan& plan) {
      return run_in_step(operation, plan, ++runs, rank);
    });
  } catch (const std::invalid_argument& refusal) {
    return json{{"refusal", refusal.what()}}.dump();
  }
  json result{{"outcome", sweep.outcome},          {"causes", json::array()},
              {"report", sweep.report->to_json()}, {"recovered", sweep.recovered},
              {"blindSpots", sweep.blind_spots},   {"message", sweep.message}};
  for (const Cause& cause : sweep.causes) {
    result["causes"].push_back({cause.id, cause.text, cause.fix});
  }
  result["intended"] = sweep.intended->weights;
  result["objective"] = sweep.intended->description;
  if (sweep.first_break) result["firstBreak"] = *sweep.first_break;
  return result.dump();
}

OomReport sweep_from_rank(const std::string& result) {
  const json members = json::parse(result);
  require(!members.contains("refusal"), members.value("refusal", ""));
  OomReport sweep{.outcome = members["outcome"],
                  .report = Report::from_json(members["report"].get<std::string>()),
                  .intended = Objective(members["intended"].get<Weights>(), members["objective"]),
                  .recovered = members["recovered"],
                  .blind_spots = members["blindSpots"],
                  .message = members["message"]};
  for (const json& cause : members["causes"])
    sweep.causes.push_back({cause[0], cause[1], cause[2]});
  if (members.contains("firstBreak")) sweep.first_break = members["firstBreak"].get<OomFault>();
  return sweep;
}

std::optional<OomReport> sweep_from_failure(const std::string& message) {
  OomFault fault;
  std::string evidence;
  std::istringstream lines(message);
  for (std::string line; std::getline(lines, line);) {
    const size_t start = line.find(kAnnouncement);
    if (start != std::string::npos) {
      const json announced = json::parse(line.substr(start + kAnnouncement.size()), nullptr, false);
      if (announced.is_object()) fault = announced.get<OomFault>();
    } else if (line.find("\"rank\":") == std::string::npos) {
      // The output is only kept from some point on, which may be inside an announcement.
      evidence += line + "\n";
    }
  }
  if (fault.kind == OomFault::Kind::none) return std::nullopt;
  const bool out_of_step = message.find(kOutOfStep) != std::string::npos ||
                           message.find(kSizesDiffer) != std::string::npos;
  return broken_sweep(fault, {out_of_step ? oom::ranks_out_of_step() : oom::rank_failed()},
                      evidence);
}

}  // namespace detail
}  // namespace xray
