#include "ddp/launch.hpp"

#include <gmock/gmock.h>
#include <sys/wait.h>
#include <torch/types.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <iostream>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "ddp/local_ranks.hpp"
#include "token_xray/ranks_gtest.hpp"

namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using xray::Rank;
using xray::RankFailure;
using xray::detail::Launch;
using xray::detail::run_on_ranks;
using Kind = RankFailure::Kind;

bool has_children() { return waitpid(-1, nullptr, WNOHANG) != -1; }
bool is_rank() { return xray::detail::launcher_link() != nullptr; }

std::string sum_of_indices(Rank& rank) {
  return std::to_string(rank.index()) + ":" +
         std::to_string(static_cast<int>(rank.sum(rank.index())));
}

RankFailure failure_of(const Launch& launch, const xray::detail::RankFunction& function) {
  try {
    run_on_ranks(launch, function);
  } catch (const RankFailure& failure) {
    EXPECT_FALSE(has_children());
    return failure;
  }
  throw std::logic_error("the run did not fail");
}

/// Rank 1 misbehaves between two collectives, while rank 0 waits for it in the second.
RankFailure when_rank_1(const std::function<void()>& misbehaves,
                        std::chrono::seconds timeout = 60s) {
  const RankFailure failure = failure_of({"run", {.timeout = timeout}}, [&](Rank& rank) {
    rank.sum(1);
    std::cout << "last words of " << rank.index();
    if (rank.index() == 1) misbehaves();
    return sum_of_indices(rank);
  });
  EXPECT_EQ(failure.rank(), 1);
  EXPECT_THAT(failure.output(), HasSubstr("last words of 1"));
  EXPECT_THAT(failure.what(), AllOf(HasSubstr("run: rank 1 of 2 "), HasSubstr("last words of 1")));
  return failure;
}

TEST(Launch, LaterLaunchesSeeWhatEarlierOnesReturnedOrThrew) {
  const auto first = run_on_ranks({"run"}, sum_of_indices);
  ASSERT_THAT(first, ElementsAre("0:1", "1:1"));
  const RankFailure second =
      failure_of({"run", {.world = 1}}, [](Rank&) -> std::string { throw 7; });
  const auto third = run_on_ranks({"run", {.world = 3}}, [&](Rank& rank) {
    return first[1] + " " + std::to_string(second.rank()) + " " + sum_of_indices(rank);
  });
  EXPECT_THAT(third, ElementsAre("1:1 0 0:3", "1:1 0 1:3", "1:1 0 2:3"));
  EXPECT_FALSE(has_children());
}

TEST(Launch, EachTurnOfALoopRunsItsOwnClosureAndMayReturnMegabytes) {
  for (const char letter : {'\0', '\xff'}) {
    const std::string large(3'000'000, letter);
    EXPECT_TRUE(run_on_ranks({"run", {.world = 1}}, [&](Rank&) { return large + ""; })[0] == large);
  }
}

TEST(Launch, TwoThreadsMayLaunchAtOnce) {
  const auto launch = [](const std::string& name) {
    return run_on_ranks({"run", {.world = 1}, name}, [&](Rank&) { return name; });
  };
  auto other = std::async(std::launch::async, launch, "other");
  auto another = std::async(std::launch::async, launch, "another");
  EXPECT_THAT(other.get(), ElementsAre("other"));
  EXPECT_THAT(another.get(), ElementsAre("another"));
}

class LaunchInSuiteSetUp : public testing::TestWithParam<int> {
 protected:
  static void SetUpTestSuite() {
    from_set_up = run_on_ranks({"run", {.world = 1}}, sum_of_indices)[0];
  }
  static inline std::string from_set_up;
};

TEST_P(LaunchInSuiteSetUp, ReachesTheRanksOfATest) {
  const auto result = run_on_ranks({"run", {.world = 1}},
                                   [](Rank&) { return from_set_up + std::to_string(GetParam()); });
  EXPECT_THAT(result, ElementsAre("0:07"));
}

INSTANTIATE_TEST_SUITE_P(Parameterised, LaunchInSuiteSetUp, testing::Values(7));

TEST(Launch, SharedRanksKeepTheirProcessesAndSurviveAFailure) {
  const auto work = [](const std::string& name) {
    return run_on_ranks({"run", {.world = name == "two" ? 2 : 1}}, [&](Rank& rank) {
      if (name == "bad") throw std::runtime_error("bad");
      return std::to_string(getpid()) + " " + name + " " + sum_of_indices(rank);
    });
  };
  const auto shared = [&](const std::string& name) {
    const xray::detail::SharedRanks ranks(name, work);
    return work(name)[0];
  };
  const std::string one = shared("one");
  const std::string process = one.substr(0, one.find(' '));
  EXPECT_EQ(shared("two"), process + " two 0:1");
  EXPECT_EQ(shared("one"), process + " one 0:0");
  EXPECT_THROW(shared("bad"), RankFailure);
  EXPECT_FALSE(has_children());
}

TEST(Launch, OnePlaceMayLaunchAgainWithAnotherIdentity) {
  const auto twice = [](const std::string&) {
    std::string so_far;
    for (const char* identity : {"first", "second"}) {
      const auto extended = [&](Rank&) { return so_far + identity; };
      so_far = run_on_ranks({"run", {.world = 1}, identity}, extended)[0];
    }
    return so_far;
  };
  {
    const xray::detail::SharedRanks ranks("twice", twice);
    EXPECT_EQ(twice(""), "firstsecond");
  }
  EXPECT_EQ(twice(""), "firstsecond");
  // A failure ends the shared processes, which later tests must not find.
  const xray::detail::SharedRanks ranks("end", [](const std::string&) {});
  failure_of({"run", {.world = 1}}, sum_of_indices);
}

TEST(Launch, CountsCollectiveCallsButNotSendsAndReceives) {
  const auto counts = run_on_ranks({"run"}, [](Rank& rank) {
    std::vector<torch::Tensor> values{torch::ones({1})};
    c10d::ProcessGroup& group = rank.group();
    (rank.index() == 0 ? group.send(values, 1, 0) : group.recv(values, 0, 0))->wait();
    group.broadcast(values)->wait();
    group.barrier()->wait();
    rank.sum(1);
    return std::to_string(xray::detail::collective_calls(rank));
  });
  EXPECT_THAT(counts, ElementsAre("3", "3"));
}

TEST(FailingRank, Throws) {
  const auto failure = when_rank_1([] { throw std::runtime_error("no such shard"); });
  EXPECT_EQ(failure.kind(), Kind::threw);
  EXPECT_THAT(failure.what(), HasSubstr("threw: no such shard"));
}

TEST(FailingRank, Crashes) {
  const auto failure = when_rank_1([] { std::raise(SIGSEGV); });
  EXPECT_EQ(failure.kind(), Kind::died);
  EXPECT_THAT(failure.what(), HasSubstr("signal 11"));
}

TEST(FailingRank, IsKilled) {
  EXPECT_THAT(when_rank_1([] { std::raise(SIGKILL); }).what(), HasSubstr("signal 9"));
}

TEST(FailingRank, ExitsAsIfAllWereWell) {
  EXPECT_THAT(when_rank_1([] { _exit(0); }).what(), HasSubstr("exited with status 0 during"));
}

TEST(FailingRank, Freezes) {
  const auto failure = when_rank_1(pause, 3s);
  EXPECT_EQ(failure.kind(), Kind::timed_out);
  EXPECT_THAT(failure.what(), HasSubstr("within 3 s"));
}

TEST(FailingRank, IsStopped) {
  EXPECT_THAT(when_rank_1([] { std::raise(SIGSTOP); }, 3s).what(),
              HasSubstr("rank 1: stopped by a signal"));
}

TEST(FailingRank, FailsAnAssertion) {
  const auto failure = when_rank_1([] { ADD_FAILURE() << "too few rows"; });
  EXPECT_THAT(failure.what(), AllOf(HasSubstr("an assertion failed"), HasSubstr("too few rows")));
}

TEST(FailingRank, MakesFewerCollectiveCalls) {
  const auto failure = failure_of({"run"}, [](Rank& rank) {
    for (int i = rank.index(); i < 3; ++i) rank.sum(1);
    return "";
  });
  EXPECT_EQ(failure.kind(), Kind::out_of_step);
  EXPECT_THAT(failure.what(),
              HasSubstr("rank 1 of 2 finished after 2 collective calls, but rank 0 had begun 3"));
}

TEST(FailingRank, PrintsWithoutEndAndOnlyTheEndIsKept) {
  const auto failure = failure_of({"run", {.world = 1}}, [](Rank&) -> std::string {
    std::cout << "first" << std::string(5'000'000, '.') << "last";
    throw std::runtime_error("done");
  });
  EXPECT_THAT(failure.output(), AllOf(testing::EndsWith("last"), Not(HasSubstr("first"))));
}

TEST(FailingRank, NeverComesToTheCall) {
  if (is_rank()) return;
  EXPECT_THAT(failure_of({"run", {.world = 1}}, sum_of_indices).what(),
              HasSubstr("before it reached the step"));
}

TEST(FailingRank, FreezesBeforeTheCall) {
  if (is_rank()) pause();
  const Launch launch{.operation = "run", .ranks = {.world = 1, .timeout = 0.1s}, .startup = 0.5};
  EXPECT_THAT(failure_of(launch, sum_of_indices).what(),
              HasSubstr("did not reach the step within 0.5 s"));
}

TEST(FailingRank, ComesToTheCallWithOtherArguments) {
  EXPECT_THAT(failure_of({"run", {.world = 1}, std::to_string(getpid())}, sum_of_indices).what(),
              HasSubstr("other arguments"));
}

TEST(FailingRank, StartsRanksOfItsOwn) {
  const auto nested = [](Rank&) { return run_on_ranks({"inner"}, sum_of_indices)[0]; };
  EXPECT_THAT(failure_of({"run", {.world = 1}}, nested).what(), HasSubstr("ranks of its own"));
}

TEST(Launch, RefusesBadInput) {
  const auto refused = [](const xray::Ranks& ranks, const char* part) {
    EXPECT_THAT([&] { run_on_ranks({"run", ranks}, sum_of_indices); },
                testing::ThrowsMessage<std::invalid_argument>(HasSubstr(part)));
  };
  refused({.world = 0}, "from 1 to 64, but is 0");
  refused({.world = -2}, "but is -2");
  refused({.world = 65}, "but is 65");
  refused({.timeout = 0s}, "timeout must be above 0");
  refused({.world = 3, .split = {{{0}}, {{1}}}}, "lists 2 ranks");
}

}  // namespace
