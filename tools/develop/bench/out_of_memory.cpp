#include <torch/torch.h>

#include "scenarios/collate.hpp"
#include "token_xray/batchers.hpp"
#include "token_xray/oom.hpp"
#include "tools/develop/bench/bench.hpp"
#include "xray/support/require.hpp"

namespace xray::bench {
namespace {

void sweep_from(int64_t size) {
  const auto step = [size](Probe& model, const Sequences& sequences) {
    std::vector<int64_t> lengths;
    for (const auto& sequence : sequences) lengths.push_back(std::ssize(sequence));
    AdaptiveBatcher(size).backward(model, lengths, [&](const MicroBatch& records) {
      Sequences batch;
      for (const int i : records) batch.push_back(sequences[i]);
      const scenarios::Collated padded = scenarios::pad(batch);
      return model.loss(padded.ids, padded.labels, {}, 1);
    });
  };
  OomReport sweep;
  const double time = seconds([&] { sweep = sweep_oom(step); }, 3);
  detail::require(sweep.passed(), "the step under measurement must pass.");
  print(detail::text("full sweep, micro-batches of ", size, ", ", sweep.recovered, " faults"), time,
        "s", "under 30");
}

const Register out_of_memory("out-of-memory", [] {
  sweep_from(8);
  sweep_from(2);
});

}  // namespace
}  // namespace xray::bench
