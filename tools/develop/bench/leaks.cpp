// What a clean verdict costs, against one forward and backward pass of the batch per sequence.
#include "probe_model/probe_state.hpp"
#include "scenarios/leak_loops.hpp"
#include "tools/develop/bench/bench.hpp"

namespace xray::bench {
namespace {

using scenarios::LaidOut;

/// Four sequences to a row.
LaidOut packed(const Sequences& sequences) { return scenarios::lay_out(sequences, {.per_row = 4}); }

void run() {
  Sequences seen;
  int64_t vocab = 0;
  const auto clean = [&](int count, int length) {
    const auto step = [&](Probe& model, const Sequences& sequences) {
      seen = sequences, vocab = model.vocab_size();
      const LaidOut batch = packed(sequences);
      model.loss(batch.ids, batch.labels, {.position_ids = batch.positions}).backward();
    };
    const LeakReport report = measure_leaks(step, std::vector<int>(count, length));
    if (!check_no_leak(report).passed()) throw std::logic_error(check_no_leak(report).message);
    return report;
  };
  print("backward passes for 256 clean sequences, with the step's own", clean(256, 16).passes() + 1,
        "", "at most 16");

  const double shared = seconds([&] { clean(64, 64); }, 3);
  const auto one_by_one = [&] {
    const auto model = detail::live_probe(vocab, {});
    const LaidOut batch = packed(seen);
    for (const auto& ids : seen) {
      const torch::Tensor others = torch::isin(batch.ids, torch::tensor(ids), false, true);
      model->zero_grad();
      model
          ->loss(batch.ids, batch.labels.masked_fill(others, -100),
                 {.position_ids = batch.positions})
          .backward();
    }
  };
  print("a clean verdict on 64 sequences of 64 tokens", shared, "s");
  print("its gain over one forward and backward per sequence", seconds(one_by_one, 1) / shared, "x",
        "at least 5");
}

const Register registered("leaks", run);

}  // namespace
}  // namespace xray::bench
