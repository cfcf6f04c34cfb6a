#include "xray/ranks/exchange.hpp"

#include <gmock/gmock.h>

#include <map>

namespace {

using namespace xray::detail;
using testing::ElementsAre;
using testing::HasSubstr;
using xray::RankFailure;
using Phase = RankState::Phase;
using Kind = RankFailure::Kind;

constexpr double kTimeout = 10;
const RankState kLostPeer{Phase::threw, 1, "[gloo/transport/tcp/pair.cc] Connection closed"};

/// Ranks on a map and a simulated clock. What other ranks do happens while one of them sleeps.
class Exchange : public testing::Test {
 protected:
  RankExchange rank(int index, int processes = 2) {
    const auto set = [this](const std::string& key, const std::string& value) {
      if (store_is_gone) throw StoreLost("connection reset");
      keys[key] = value;
    };
    const auto get = [this](const std::string& key) {
      if (store_is_gone) throw StoreLost("connection reset");
      return keys.contains(key) ? std::optional(keys[key]) : std::nullopt;
    };
    const auto sleep = [this](double seconds) {
      time += seconds;
      if (!events.empty() && events.begin()->first <= time)
        events.extract(events.begin()).mapped()();
    };
    return {{set, get}, "test", {"run", 2, kTimeout}, index, processes, [this] { return time; },
            sleep};
  }

  static RankFailure failure_of(const std::function<void()>& call) {
    try {
      call();
    } catch (const RankFailure& failure) {
      return failure;
    }
    throw std::logic_error("the exchange did not fail");
  }

  std::map<std::string, std::string> keys;
  std::map<double, std::function<void()>> events;
  double time = 0;
  bool store_is_gone = false;
  RankExchange first = rank(0);
  RankExchange second = rank(1);
};

TEST_F(Exchange, GivesEveryRankTheResultsOfEachRound) {
  events[50] = [&] { second.arrive(); };
  first.arrive();
  for (const std::string round : {"a", "b"}) {
    Fields on_second;
    events[time + 1] = [&] { on_second = second.finish({Phase::finished, 3, round + "1"}); };
    EXPECT_THAT(first.finish({Phase::finished, 3, round + "0"}),
                ElementsAre(round + "0", round + "1"));
    EXPECT_THAT(on_second, ElementsAre(round + "0", round + "1"));
  }
  EXPECT_NEAR(time, 52, 0.1);
}

TEST_F(Exchange, Rank0LeavesAfterAProcessThatOnlyReceivesTheResults) {
  Fields on_extra;
  events[1] = [&] { second.finish({Phase::finished, 0, "1"}); };
  events[7] = [&] { on_extra = rank(2, 3).finish({Phase::finished}); };
  rank(0, 3).finish({Phase::finished, 0, "0"});
  EXPECT_THAT(on_extra, ElementsAre("0", "1"));
  EXPECT_NEAR(time, 7, 0.1);
}

TEST_F(Exchange, NamesARankThatNeverArrives) {
  EXPECT_THAT(failure_of([&] { second.arrive(); }).what(),
              HasSubstr("rank 0 of 2 did not reach the step within 60 s"));
  EXPECT_NEAR(time, kStartupSeconds, 0.1);
}

TEST_F(Exchange, NamesASilentRankAndDisconnectsBeforeItWaitsToLeave) {
  double disconnected = 0;
  const auto failure =
      failure_of([&] { first.finish({Phase::finished}, [&] { disconnected = time; }); });
  EXPECT_EQ(failure.kind(), Kind::timed_out);
  EXPECT_THAT(failure.what(), HasSubstr("rank 1 of 2 gave no answer"));
  EXPECT_NEAR(disconnected, kTimeout + kGraceSeconds, 0.1);
  EXPECT_NEAR(time, disconnected + kGraceSeconds, 0.1);
}

TEST_F(Exchange, WaitsOnlyBrieflyForARankWhoseConnectionIsLost) {
  EXPECT_EQ(failure_of([&] { second.finish(kLostPeer); }).rank(), 0);
  EXPECT_NEAR(time, kGraceSeconds, 0.1);
}

TEST_F(Exchange, PassesOnWhyARankAbandonedTheStep) {
  events[2] = [&] { second.abandon({Phase::threw, 0, "no such shard"}); };
  EXPECT_THAT(failure_of([&] { first.finish(kLostPeer); }).what(),
              HasSubstr("rank 1 of 2 threw: no such shard"));
  EXPECT_NEAR(time, 2, 0.1);
}

TEST_F(Exchange, ALostStoreIsRank0sFailure) {
  events[1] = [&] { store_is_gone = true; };
  const auto failure = failure_of([&] { second.finish({Phase::finished}); });
  EXPECT_EQ(failure.kind(), Kind::died);
  EXPECT_EQ(failure.rank(), 0);
  EXPECT_THAT(failure.what(), HasSubstr("connection reset"));
  EXPECT_NO_THROW(second.abandon({Phase::threw}));
}

TEST_F(Exchange, AStoreThatIsLostAfterTheRoundTakesNoResultAway) {
  events[1] = [&] { second.finish({Phase::finished, 0, "1"}); };
  events[2] = [&] { store_is_gone = true; };
  EXPECT_THAT(rank(0, 3).finish({Phase::finished, 0, "0"}), ElementsAre("0", "1"));
}

TEST_F(Exchange, AMeetingWaitsForASlowRankButNotForOneInASurplusCall) {
  second.set_calls(4);
  events[100] = [&] {
    second.meet({Phase::finished, 4, "1"});
    second.set_calls(6);
  };
  EXPECT_THAT(first.meet({Phase::finished, 4, "0"}), ElementsAre("0", "1"));
  const auto failure = failure_of([&] { first.meet({Phase::finished, 5}); });
  EXPECT_EQ(failure.kind(), Kind::out_of_step);
  EXPECT_THAT(failure.what(), HasSubstr("after 5 collective calls, but rank 1 had begun 6"));
}

}  // namespace
