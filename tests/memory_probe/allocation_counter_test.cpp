#include "memory_probe/allocation_counter.hpp"

#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <thread>

namespace {

using xray::detail::AllocationCounter;

torch::Tensor bytes(int64_t count) { return torch::empty({count}, torch::kUInt8); }
bool always(int64_t, int64_t) { return true; }

TEST(AllocationCounter, CountsLiveAndPeakBytes) {
  torch::Tensor older = bytes(1000);
  AllocationCounter counter;
  const torch::Tensor kept = bytes(100);
  bytes(50);
  EXPECT_FALSE(counter.counts(older.data_ptr()));
  older.reset();
  EXPECT_TRUE(counter.counts(kept.data_ptr()));
  EXPECT_EQ(counter.live_bytes(), 100);
  EXPECT_EQ(counter.peak_bytes(), 150);
  EXPECT_EQ(counter.allocations(), 2);
  counter.restart();
  EXPECT_EQ(counter.peak_bytes(), 100);
  EXPECT_EQ(counter.allocations(), 0);
}

TEST(AllocationCounter, Nests) {
  const AllocationCounter outer([](int64_t size, int64_t live) { return size + live > 100; });
  const torch::Tensor first = bytes(60);
  const AllocationCounter inner;
  bytes(30);
  EXPECT_THROW(bytes(50), c10::OutOfMemoryError);
  EXPECT_EQ(inner.peak_bytes(), 30);
  EXPECT_EQ(outer.peak_bytes(), 90);
}

TEST(AllocationCounter, RestoresTheAllocatorAndLeavesItsTensorsUsable) {
  const c10::Allocator* before = c10::GetCPUAllocator();
  torch::Tensor survivor;
  const auto fail = [&] {
    const AllocationCounter counter([](int64_t size, int64_t) { return size > 8; });
    survivor = bytes(8);
    bytes(9);
  };
  EXPECT_THROW(fail(), c10::OutOfMemoryError);
  EXPECT_EQ(c10::GetCPUAllocator(), before);
  EXPECT_EQ(survivor.resize_({4096}).fill_(1).sum().item<int64_t>(), 4096);
}

TEST(AllocationCounter, LeavesOtherThreadsAlone) {
  const AllocationCounter counter(always);
  std::thread([] {
    EXPECT_NO_THROW(bytes(10));
    const AllocationCounter own;
    bytes(20);
    EXPECT_EQ(own.peak_bytes(), 20);
  }).join();
  EXPECT_THROW(bytes(1), c10::OutOfMemoryError);
  EXPECT_EQ(counter.allocations(), 0);
}

TEST(AllocationCounter, ServesKernelsThatAllocateRawMemory) {
  void* older = c10::GetCPUAllocator()->raw_allocate(64);
  torch::nn::Conv2d convolution(3, 8, 3);
  const AllocationCounter counter;
  c10::GetCPUAllocator()->raw_deallocate(older);
  convolution(torch::ones({2, 3, 32, 32})).sum().backward();
  convolution->zero_grad();
  EXPECT_GT(counter.peak_bytes(), 2 * 8 * 30 * 30 * 4);
  EXPECT_EQ(counter.live_bytes(), 0);
}

TEST(AllocationCounter, FreesWhatAFailedBackwardLeftPending) {
  const torch::Tensor x = torch::ones({1000}, torch::requires_grad());
  int64_t most_left = 0;
  for (int failing = 1; failing <= 16; ++failing) {
    int seen = 0;
    const AllocationCounter counter([&](int64_t, int64_t) { return ++seen == failing; });
    try {
      (x.sin() * x.cos()).sum().backward();
    } catch (const c10::OutOfMemoryError&) {
      x.mutable_grad().reset();
      most_left = std::max(most_left, counter.live_bytes());
      xray::detail::release_failed_backward();
      EXPECT_EQ(counter.live_bytes(), 0) << failing;
    }
  }
  EXPECT_GT(most_left, 0);
}

TEST(MeterDeathTest, SaysSoIfAnotherAllocatorOutranksIt) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto outranked = [] {
    c10::SetCPUAllocator(c10::GetDefaultCPUAllocator(), 1);
    try {
      const AllocationCounter counter;
    } catch (const std::runtime_error& error) {
      std::cerr << error.what();
      std::_Exit(3);
    }
  };
  EXPECT_EXIT(outranked(), testing::ExitedWithCode(3), "priority");
}

}  // namespace
