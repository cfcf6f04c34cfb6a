#include <token_xray/gtest.hpp>

void step(xray::Probe& model, const xray::Sequences& sequences) {
  for (const auto& sequence : sequences) {  // your own batching, loss and backward
    const torch::Tensor ids = torch::tensor(sequence).unsqueeze(0);
    (model.loss(ids, ids) / std::ssize(sequences)).backward();
  }
}

TEST(Trainer, WeighsEveryTokenEqually) {
  const xray::Report report = xray::measure(step, {5, 9, 3, 12});
  EXPECT_TOKEN_MEAN(report);
}
