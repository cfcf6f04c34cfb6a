#include "token_xray/samplers.hpp"

#include <gmock/gmock.h>

#include "tests/intended/vectors.hpp"

namespace {

using namespace xray::intended;
using xray::Split;

std::vector<std::vector<int>> by_rank(const Split& split) {
  std::vector<std::vector<int>> ranks;
  for (const auto& rank : split) {
    auto& all = ranks.emplace_back();
    for (const auto& batch : rank) all.insert(all.end(), batch.begin(), batch.end());
  }
  return ranks;
}

TEST(Samplers, ReproduceTheWorkedExamples) {
  const auto examples = vectors::of_family("sampler");
  ASSERT_EQ(examples.size(), 10);
  for (const auto& example : examples) {
    SCOPED_TRACE(example.at("name").get<std::string>());
    const auto& inputs = example.at("inputs");
    const auto sampler = inputs.contains("batch_size") ? accelerate_shards : distributed_sampler;
    const Split split =
        sampler(inputs.at("samples"), inputs.at("ranks"),
                {.batch_size = inputs.value("batch_size", 1), .drop_last = inputs.at("drop_last")});
    EXPECT_EQ(nlohmann::json(by_rank(split)), example.at("expected").at("indices_per_rank"));
    EXPECT_EQ(nlohmann::json(copies(split, inputs.at("samples"))),
              example.at("expected").at("copies"));
  }
}

TEST(Samplers, PaddingRepeatsTheHeadOfAShuffledOrder) {
  EXPECT_EQ(distributed_sampler(5, 2, {.batch_size = 2, .order = {3, 1, 4, 0, 2}}),
            (Split{{{3, 4}, {2}}, {{1, 0}, {3}}}));
  EXPECT_EQ(accelerate_shards(3, 2, {.batch_size = 2, .order = {2, 0, 1}}),
            (Split{{{2, 0}}, {{1, 2}}}));
}

TEST(Samplers, NoSamplesLeaveEveryRankEmpty) {
  EXPECT_EQ(distributed_sampler(0, 3), Split(3));
  EXPECT_EQ(accelerate_shards(0, 2, {.batch_size = 4}), Split(2));
}

TEST(Samplers, RefuseBadInputAndNameTheCause) {
  const auto says = [](const char* part) {
    return testing::ThrowsMessage<std::invalid_argument>(testing::HasSubstr(part));
  };
  EXPECT_THAT([] { distributed_sampler(-1, 2); }, says("cannot be -1"));
  EXPECT_THAT([] { distributed_sampler(4, 0); }, says("at least 1 rank"));
  EXPECT_THAT([] { accelerate_shards(4, 2, {.batch_size = 0}); }, says("batch_size"));
  EXPECT_THAT([] { accelerate_shards(4, 1 << 20, {.batch_size = 1 << 20}); }, says("at most"));
  EXPECT_THAT([] { distributed_sampler(2, 2, {.order = {0}}); }, says("the order has 1"));
  EXPECT_THAT([] { distributed_sampler(2, 2, {.order = {1, 1}}); }, says("sample 1 twice"));
  EXPECT_THAT([] { distributed_sampler(2, 2, {.order = {0, 2}}); }, says("names sample 2"));
  EXPECT_THAT([] { copies({{{0}}, {{2}}}, 2); }, says("names sequence 2"));
}

}  // namespace
