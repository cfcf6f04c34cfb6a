// Loops that retry when memory runs out, each swept with injected faults.
#include <torch/torch.h>

#include "scenarios/collate.hpp"
#include "scenarios/scenario.hpp"
#include "token_xray/batchers.hpp"
#include "token_xray/oom.hpp"
#include "xray/oom/oom_sweep.hpp"

namespace xray::scenarios {
namespace {

torch::Tensor summed_loss(Probe& model, const Sequences& batch) {
  const Collated padded = pad(batch);
  return token_losses(model.forward(padded.ids), padded.labels).sum();
}

template <class Batcher>
void step_with(Batcher&& batcher, Probe& model, const Sequences& sequences) {
  std::vector<int64_t> lengths;
  for (const auto& sequence : sequences) lengths.push_back(std::ssize(sequence));
  batcher.backward(model, lengths, [&](const MicroBatch& records) {
    Sequences batch;
    for (const int i : records) batch.push_back(sequences[i]);
    return summed_loss(model, batch);
  });
}

void adaptive(Probe& model, const Sequences& sequences) {
  step_with(AdaptiveBatcher(8), model, sequences);
}

void predictive(Probe& model, const Sequences& sequences) {
  struct Silent : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;
  const c10::WarningUtils::WarningHandlerGuard no_warning_per_fault(&silent);
  step_with(PredictiveBatcher(CostModel({0, 1, 0}), /*budget_bytes=*/70), model, sequences);
}

void keeps_partial_gradients(Probe& model, const Sequences& sequences) {
  for (int size = 8;; size /= 2) {
    try {
      for (const Sequences& batch : chunks(sequences, size)) {
        (summed_loss(model, batch) / count_targets(sequences)).backward();
      }
      return;
    } catch (const c10::OutOfMemoryError&) {
      if (size == 1) throw;
    }
  }
}

void retries_the_last_microbatch(Probe& model, const Sequences& sequences) {
  Sequences batch = sequences;
  for (int size = 4;; size /= 2) {
    try {
      model.zero_grad();
      const double targets = count_targets(batch);
      for (const Sequences& microbatch : chunks(batch, size)) {
        batch = microbatch;
        (summed_loss(model, batch) / targets).backward();
      }
      return;
    } catch (const c10::OutOfMemoryError&) {
      if (size == 1) throw;
    }
  }
}

void skips_the_microbatch(Probe& model, const Sequences& sequences) {
  for (const Sequences& batch : chunks(sequences, 4)) {
    try {
      (summed_loss(model, batch) / count_targets(sequences)).backward();
    } catch (const c10::OutOfMemoryError&) {
      continue;
    }
  }
}

void keeps_the_normaliser(Probe& model, const Sequences& sequences) {
  const int accumulation = 1;
  for (int size = 8;; size /= 2) {
    try {
      model.zero_grad();
      for (const Sequences& batch : chunks(sequences, size)) {
        (summed_loss(model, batch) / count_targets(batch) / accumulation).backward();
      }
      return;
    } catch (const c10::OutOfMemoryError&) {
      if (size == 1) throw;
    }
  }
}

void retries_the_same_size(Probe& model, const Sequences& sequences) {
  for (;;) {
    try {
      model.zero_grad();
      (summed_loss(model, sequences) / count_targets(sequences)).backward();
      return;
    } catch (const c10::OutOfMemoryError&) {
      continue;
    }
  }
}

/// A sample of the faults, which keeps the report quick. The batchers' tests fail every allocation.
auto swept(void (*step)(Probe&, const Sequences&), detail::Expectation expected = {},
           bool byte_caps = false) {
  return [step, expected = std::move(expected), byte_caps] {
    const OomOptions quick{.stride = 55, .byte_caps = byte_caps, .max_retries = 1};
    return detail::oom_panel(sweep_oom(step, default_lengths(), {}, quick), expected);
  };
}

/// The default batch, where each half gives all its targets one weight.
Weights by_half(double first, double second) {
  Weights weights = intended::token_sum({2, 1, 3, 19, 1, 2, 1, 2});
  for (size_t i = 0; i < weights.size(); ++i) std::ranges::fill(weights[i], i < 4 ? first : second);
  return weights;
}

const Register registered(
    75,
    {right("oom-adaptive-batcher", "Out of memory: the adaptive batcher", swept(adaptive)),
     right("oom-predictive-batcher", "Out of memory: the predictive batcher", swept(predictive)),
     wrong("oom-partial-gradients", "Out of memory: a retry without zero_grad",
           swept(keeps_partial_gradients, {"oom-partial-gradients"})),
     wrong("oom-shrinking-batch", "Out of memory: the retry sees one micro-batch",
           swept(retries_the_last_microbatch, {"oom-samples-lost", by_half(1.0 / 25, 0)})),
     wrong("oom-skipped-microbatch", "Out of memory: the micro-batch is skipped",
           swept(skips_the_microbatch, {"oom-samples-lost", by_half(0, 1.0 / 31)})),
     wrong("oom-old-normaliser", "Out of memory: the old accumulation count",
           swept(keeps_the_normaliser, {"oom-old-normaliser", by_half(1.0 / 25, 1.0 / 6)})),
     wrong("oom-endless-retry", "Out of memory: the same size again",
           swept(retries_the_same_size, {"oom-endless-retry"}, /*byte_caps=*/true))});

}  // namespace
}  // namespace xray::scenarios
