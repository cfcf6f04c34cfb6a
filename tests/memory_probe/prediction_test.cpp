// The predictive batcher against real peaks, on an ordinary LLaMA.
#include "memory_probe/allocation_counter.hpp"
#include "memory_probe/peak_tracker.hpp"
#include "probe_model/probe_state.hpp"
#include "tests/memory_probe/steps.hpp"
#include "tests/memory_probe/warnings.hpp"

namespace {

/// With a whole mask, the peak has a part that grows with length².
class Prediction : public testing::TestWithParam<bool> {
 protected:
  torch::Tensor loss(xray::BatchShape shape) const {
    const torch::Tensor ids = torch::full({shape.rows, shape.length}, 9);
    xray::Inputs inputs;
    if (GetParam()) {
      inputs.attention_mask =
          torch::ones({shape.rows, shape.length, shape.length}, torch::kBool).tril();
    }
    return model.loss(ids, ids, inputs, 1);
  }

  const std::shared_ptr<xray::Probe> probe = xray::detail::live_probe(256, {torch::kFloat32});
  xray::Probe& model = *probe;
  const xray::ShapeLoss loss_on_shape = [this](xray::BatchShape shape) { return loss(shape); };
};

TEST_P(Prediction, IsWithinTenPercentOnOtherShapes) {
  const xray::CostModel cost =
      xray::calibrate_cost(model, loss_on_shape, {{1, 64}, {4, 64}, {2, 128}, {1, 256}, {2, 256}});
  for (const xray::BatchShape shape : std::vector<xray::BatchShape>{
           {3, 40}, {16, 24}, {1, 100}, {5, 200}, {12, 96}, {1, 600}, {3, 512}}) {
    const double ratio = cost.peak_bytes(shape) / xray::measure_peak(model, loss_on_shape, shape);
    EXPECT_NEAR(ratio, 1, 0.1) << shape.rows << " x " << shape.length;
  }
}

TEST_P(Prediction, KeepsAnUpdateUnderItsBudget) {
  const std::vector<int64_t> lengths{300, 40, 64, 250, 33, 90, 120, 45, 200, 70, 80, 150, 60, 50};
  const double budget_bytes = 8e6;
  const xray::SummedLoss summed_loss = [&](const xray::MicroBatch& records) {
    const auto length_of = [&](int i) { return lengths[i]; };
    return loss({std::ssize(records), length_of(std::ranges::max(records, {}, length_of))});
  };
  Warnings warnings;
  const xray::detail::PeakTracker tracker(torch::kCPU);

  const xray::CostModel cost =
      xray::calibrate_cost(model, loss_on_shape, {{1, 64}, {4, 64}, {2, 128}, {1, 256}});
  const xray::PredictiveBatcher batcher(cost, budget_bytes, {.safety = 0.9});
  batcher.backward(model, lengths, summed_loss);

  EXPECT_LE(tracker.peak_bytes(model), budget_bytes);
  EXPECT_GT(tracker.peak_bytes(model), 0.7 * budget_bytes);
  EXPECT_THAT(warnings.take(), testing::IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(Masks, Prediction, testing::Bool());

}  // namespace
