#include "xray/ranks/supervisor.hpp"

#include <gmock/gmock.h>

#include <csignal>

namespace {

using namespace xray::detail;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Optional;
using xray::RankFailure;
using Phase = RankState::Phase;
using Kind = RankFailure::Kind;

const RankState kLostPeer{Phase::threw, 2,
                          "[gloo/transport/tcp/pair.cc] Connection closed by peer"};
constexpr double kInTime = 5;
constexpr double kTooLate = 5.1;

/// At time 0, with 5 s for the step and 60 s to start.
Supervisor with(const std::vector<RankState>& states, bool exact_calls = true) {
  Supervisor supervisor({"run", static_cast<int>(states.size()), 5, 60, exact_calls}, 0);
  for (size_t r = 0; r < states.size(); ++r) supervisor.reported(r, pack_state(states[r]));
  return supervisor;
}

std::optional<RankFailure> failure_at(double now, Supervisor supervisor) {
  try {
    supervisor.results(0);
    supervisor.results(now);
    return std::nullopt;
  } catch (const RankFailure& failure) {
    return failure;
  }
}

auto Blames(int rank, Kind kind, const std::string& words = "") {
  return Optional(testing::AllOf(testing::Property(&RankFailure::rank, rank),
                                 testing::Property(&RankFailure::kind, kind),
                                 testing::Property(&RankFailure::what, HasSubstr(words))));
}

TEST(Supervisor, GivesTheResultsOnceAllRanksHaveFinishedEvenIfTheyThenExit) {
  const std::string bytes("1:\0\xff", 4);
  Supervisor supervisor = with({{Phase::finished, 1, bytes}, {Phase::running, 1}});
  supervisor.ended(0, 0);
  EXPECT_FALSE(supervisor.results(0));
  supervisor.reported(1, pack_state({Phase::finished, 1, ""}));
  EXPECT_THAT(supervisor.results(1), Optional(ElementsAre(bytes, "")));
}

TEST(Supervisor, CountsTheTimeoutFromWhenEveryRankHasReachedTheStep) {
  Supervisor supervisor = with({{Phase::running}, {Phase::starting}});
  EXPECT_THAT(failure_at(61, supervisor), Blames(1, Kind::timed_out, "reach the step within 60 s"));
  EXPECT_FALSE(supervisor.results(59));
  supervisor.reported(1, pack_state({Phase::running}));
  EXPECT_FALSE(supervisor.results(60));
  EXPECT_FALSE(supervisor.results(60 + kInTime));
  EXPECT_THROW(supervisor.results(60 + kTooLate), RankFailure);
}

TEST(Supervisor, SaysHowARankEndedAndKeepsTheEndOfItsOutput) {
  Supervisor early = with({{Phase::starting}});
  early.ended(0, 3, " A hint.");
  EXPECT_THAT(failure_at(0, early),
              Blames(0, Kind::died, "exited with status 3 before it reached the step. A hint."));

  Supervisor late = with({{Phase::starting}});
  late.printed(0, "first" + std::string(kOutputBytes, '.'));
  late.reported(0, pack_state({Phase::running}));
  late.printed(0, "last");
  late.ended(0, -SIGKILL, " A hint.");
  const auto failure = failure_at(0, late);
  ASSERT_THAT(failure, Blames(0, Kind::died, "signal 9 (Killed) during the step.\n"));
  EXPECT_EQ(failure->output(), std::string(kOutputBytes - 4, '.') + "last");
}

TEST(Supervisor, BlamesAStoppedRankOnlyOnceTheTimeIsUp) {
  Supervisor supervisor = with({{Phase::running, 1}, {Phase::running, 2}});
  supervisor.set_stopped(1, true);
  EXPECT_FALSE(failure_at(kInTime, supervisor));
  EXPECT_THAT(failure_at(kTooLate, supervisor), Blames(1, Kind::timed_out, "stopped by a signal"));
  supervisor.set_stopped(1, false);
  EXPECT_THAT(failure_at(kTooLate, supervisor), Blames(0, Kind::timed_out));
}

TEST(Supervisor, WaitsForTheCauseWhenARankOnlyLostItsPeer) {
  Supervisor supervisor = with({kLostPeer, {Phase::running, 1}});
  EXPECT_FALSE(failure_at(kInTime, supervisor));
  supervisor.ended(1, 1);
  EXPECT_THAT(failure_at(0, supervisor), Blames(1, Kind::died));
  EXPECT_THAT(failure_at(0, with({kLostPeer, {Phase::threw, 2, "own"}})), Blames(1, Kind::threw));
  EXPECT_THAT(failure_at(0, with({{Phase::finished, 2}, kLostPeer})), Blames(1, Kind::threw));
}

TEST(Supervisor, NamesTheRankThatTheOthersWaitFor) {
  const RankState waiting{Phase::running, 4};
  Supervisor supervisor = with({waiting, waiting, {Phase::running, 3}, waiting});
  supervisor.printed(2, "loading");
  EXPECT_FALSE(failure_at(kInTime, supervisor));
  EXPECT_STREQ(failure_at(kTooLate, supervisor).value().what(),
               "run: rank 2 of 4 did not finish the step within 5 s. If it is slow and not stuck, "
               "raise the timeout.\n"
               "  ranks 0 to 1: still running, with 4 collective calls begun\n"
               "  rank 2: still running, with 3 collective calls begun\n"
               "  rank 3: still running, with 4 collective calls begun\n"
               "The end of rank 2's output:\nloading");
}

TEST(Supervisor, CountsThatIncludeSendsProveNothingUntilTheTimeIsUp) {
  const std::vector<RankState> states{{Phase::running, 3}, {Phase::finished, 2}};
  EXPECT_THAT(failure_at(0, with(states)), Blames(1, Kind::out_of_step));
  EXPECT_FALSE(failure_at(kInTime, with(states, false)));
  EXPECT_THAT(failure_at(kTooLate, with(states, false)), Blames(1, Kind::out_of_step));
  EXPECT_FALSE(failure_at(kTooLate, with({{Phase::finished, 3}, {Phase::finished, 2}}, false)));
}

}  // namespace
