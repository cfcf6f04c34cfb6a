#include "memory_probe/meter.hpp"

#include <c10/core/CPUAllocator.h>
#include <gtest/gtest.h>
#include <torch/torch.h>

#include <thread>

namespace {

using xray::detail::Meter;

torch::Tensor bytes(int64_t count) { return torch::empty({count}, torch::kUInt8); }
bool always(int64_t, int64_t) { return true; }

TEST(Meter, CountsLiveAndPeakBytes) {
  torch::Tensor older = bytes(1000);
  Meter meter;
  const torch::Tensor kept = bytes(100);
  bytes(50);
  EXPECT_FALSE(meter.counts(older.data_ptr()));
  older.reset();
  EXPECT_TRUE(meter.counts(kept.data_ptr()));
  EXPECT_EQ(meter.live_bytes(), 100);
  EXPECT_EQ(meter.peak_bytes(), 150);
  EXPECT_EQ(meter.allocations(), 2);
  meter.restart();
  EXPECT_EQ(meter.peak_bytes(), 100);
  EXPECT_EQ(meter.allocations(), 0);
}

TEST(Meter, Nests) {
  const Meter outer([](int64_t size, int64_t live) { return size + live > 100; });
  const torch::Tensor first = bytes(60);
  const Meter inner;
  bytes(30);
  EXPECT_THROW(bytes(50), c10::OutOfMemoryError);
  EXPECT_EQ(inner.peak_bytes(), 30);
  EXPECT_EQ(outer.peak_bytes(), 90);
}

TEST(Meter, RestoresTheAllocatorAndLeavesItsTensorsUsable) {
  const c10::Allocator* before = c10::GetCPUAllocator();
  torch::Tensor survivor;
  const auto fail = [&] {
    const Meter meter([](int64_t size, int64_t) { return size > 8; });
    survivor = bytes(8);
    bytes(9);
  };
  EXPECT_THROW(fail(), c10::OutOfMemoryError);
  EXPECT_EQ(c10::GetCPUAllocator(), before);
  EXPECT_EQ(survivor.resize_({4096}).fill_(1).sum().item<int64_t>(), 4096);
}

TEST(Meter, LeavesOtherThreadsAlone) {
  const Meter meter(always);
  std::thread([] {
    EXPECT_NO_THROW(bytes(10));
    const Meter own;
    bytes(20);
    EXPECT_EQ(own.peak_bytes(), 20);
  }).join();
  EXPECT_THROW(bytes(1), c10::OutOfMemoryError);
  EXPECT_EQ(meter.allocations(), 0);
}

TEST(Meter, ServesKernelsThatAllocateRawMemory) {
  void* older = c10::GetCPUAllocator()->raw_allocate(64);
  torch::nn::Conv2d convolution(3, 8, 3);
  const Meter meter;
  c10::GetCPUAllocator()->raw_deallocate(older);
  convolution(torch::ones({2, 3, 32, 32})).sum().backward();
  convolution->zero_grad();
  EXPECT_GT(meter.peak_bytes(), 2 * 8 * 30 * 30 * 4);
  EXPECT_EQ(meter.live_bytes(), 0);
}

TEST(Meter, FreesWhatAFailedBackwardLeftPending) {
  const torch::Tensor x = torch::ones({1000}, torch::requires_grad());
  int64_t most_left = 0;
  for (int failing = 1; failing <= 16; ++failing) {
    int seen = 0;
    const Meter meter([&](int64_t, int64_t) { return ++seen == failing; });
    try {
      (x.sin() * x.cos()).sum().backward();
    } catch (const c10::OutOfMemoryError&) {
      x.mutable_grad().reset();
      most_left = std::max(most_left, meter.live_bytes());
      xray::detail::release_failed_backward();
      EXPECT_EQ(meter.live_bytes(), 0) << failing;
    }
  }
  EXPECT_GT(most_left, 0);
}

TEST(MeterDeathTest, SaysSoIfAnotherAllocatorOutranksIt) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto outranked = [] {
    c10::SetCPUAllocator(c10::GetDefaultCPUAllocator(), 1);
    try {
      const Meter meter;
    } catch (const std::runtime_error& error) {
      std::cerr << error.what();
      std::_Exit(3);
    }
  };
  EXPECT_EXIT(outranked(), testing::ExitedWithCode(3), "priority");
}

}  // namespace
