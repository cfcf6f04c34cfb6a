#include "xray/ranks/rank_states.hpp"

#include <gmock/gmock.h>

namespace {

using namespace xray::detail;
using Phase = RankState::Phase;
using Kind = xray::RankFailure::Kind;

const RankState kLostPeer{Phase::threw, 2,
                          "[gloo/transport/tcp/pair.cc] Connection closed by peer"};
const Watch kInTime{"run"};
const Watch kTooLate{"run", 5};

TEST(Blame, WaitsForTheCauseWhenARankOnlyLostItsPeer) {
  EXPECT_FALSE(blame({kLostPeer, {Phase::running, 1}}, kInTime));
  EXPECT_EQ(blame({kLostPeer, {Phase::died, 1}}, kInTime)->rank(), 1);
  EXPECT_EQ(blame({kLostPeer, {Phase::threw, 2, "own"}}, kInTime)->rank(), 1);
  EXPECT_EQ(blame({kLostPeer, {Phase::silent}}, kTooLate)->rank(), 1);
  EXPECT_EQ(blame({{Phase::finished, 2}, kLostPeer}, kInTime)->rank(), 1);
}

TEST(Blame, NamesTheRankThatTheOthersWaitFor) {
  const RankState waiting{Phase::running, 4};
  const std::vector<RankState> states{
      waiting, waiting, {Phase::running, 3, "", "loading"}, waiting};
  EXPECT_FALSE(blame(states, kInTime));
  EXPECT_STREQ(blame(states, kTooLate)->what(),
               "run: rank 2 of 4 did not finish the step within 5 s. If it is slow and not stuck, "
               "raise the timeout.\n"
               "  ranks 0 to 1: still running, with 4 collective calls begun\n"
               "  rank 2: still running, with 3 collective calls begun\n"
               "  rank 3: still running, with 4 collective calls begun\n"
               "The end of rank 2's output:\nloading");
}

TEST(Blame, CountsThatIncludeSendsProveNothingUntilTheTimeIsUp) {
  const std::vector<RankState> states{{Phase::running, 3}, {Phase::finished, 2}};
  EXPECT_EQ(blame(states, kInTime)->kind(), Kind::out_of_step);
  EXPECT_FALSE(blame(states, {"run", {}, false}));
  EXPECT_EQ(blame(states, {"run", 5, false})->kind(), Kind::out_of_step);
  EXPECT_FALSE(blame({{Phase::finished, 3}, {Phase::finished, 2}}, {"run", 5, false}));
}

}  // namespace
