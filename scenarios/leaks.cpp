// Padded and packed layouts. Each one that keeps its sequences apart is paired with one that does
// not.
#include "scenarios/leak_loops.hpp"
#include "scenarios/scenario.hpp"
#include "xray/leaks/leak_panel.hpp"

namespace xray::scenarios {
namespace {

void right_padded(Probe& model, const Sequences& sequences) {
  const LaidOut batch = lay_out(sequences);
  model.loss(batch.ids, batch.labels, {.attention_mask = batch.documents}).backward();
}

void left_padded(Probe& model, const Sequences& sequences) {
  const LaidOut batch = lay_out(sequences, {.pad_left = true});
  model.loss(batch.ids, batch.labels, {.attention_mask = batch.documents}).backward();
}

void padding_sought_on_the_right(Probe& model, const Sequences& sequences) {
  const LaidOut batch = lay_out(sequences, {.pad_left = true});
  const torch::Tensor before_trailing_pads = (batch.ids != kPadId).flip(1).cumsum(1).flip(1) > 0;
  model.loss(batch.ids, batch.labels, {.attention_mask = before_trailing_pads}).backward();
}

void non_causal(Probe& model, const Sequences& sequences) {
  const LaidOut batch = lay_out(sequences);
  const torch::Tensor mask = same_document(batch.documents);
  model.loss(batch.ids, batch.labels, {.attention_mask = mask}).backward();
}

void no_boundaries(Probe& model, const Sequences& sequences) {
  const LaidOut pack = one_pack(sequences);
  model.loss(pack.ids, pack.labels).backward();
}

void restarting_positions(Probe& model, const Sequences& sequences) {
  const LaidOut pack = one_pack(sequences);
  model.loss(pack.ids, pack.labels, {.position_ids = pack.positions}).backward();
}

void positions_under_ones(Probe& model, const Sequences& sequences) {
  const LaidOut pack = one_pack(sequences);
  const Inputs inputs{.attention_mask = torch::ones_like(pack.ids), .position_ids = pack.positions};
  model.loss(pack.ids, pack.labels, inputs).backward();
}

void document_numbers_as_mask(Probe& model, const Sequences& sequences) {
  const LaidOut pack = one_pack(sequences);
  const Inputs inputs{.attention_mask = pack.documents, .position_ids = pack.positions};
  model.loss(pack.ids, pack.labels, inputs).backward();
}

void cumulative_lengths(Probe& model, const Sequences& sequences) {
  const LaidOut pack = one_pack(sequences);
  const torch::Tensor starts = pack.documents.flatten().bincount().cumsum(0);
  const Inputs inputs{.cumulative_lengths = starts};
  model.loss(pack.ids, pack.labels, inputs).backward();
}

void block_mask(Probe& model, const Sequences& sequences) {
  const LaidOut pack = one_pack(sequences);
  const Inputs inputs{.attention_mask = same_document(pack.documents).tril(),
                      .position_ids = pack.positions};
  model.loss(pack.ids, pack.labels, inputs).backward();
}

void block_mask_off_by_one(Probe& model, const Sequences& sequences) {
  const LaidOut pack = one_pack(sequences);
  const torch::Tensor is_last = pack.positions.roll(-1, 1) == 0;
  const Inputs inputs{.attention_mask = same_document(is_last.cumsum(1)).tril(),
                      .position_ids = pack.positions};
  model.loss(pack.ids, pack.labels, inputs).backward();
}

void window_from_flat_offsets(Probe& model, const Sequences& sequences) {
  const LaidOut pack = one_pack(sequences);
  const torch::Tensor window = torch::ones_like(same_document(pack.documents)).tril().triu(-2);
  const Inputs inputs{.attention_mask = window, .position_ids = pack.positions};
  model.loss(pack.ids, pack.labels, inputs).backward();
}

using Cells = std::vector<std::pair<int, int>>;
using detail::LeakExpectation;

const Lengths kLengths{5, 7, 4};
const Cells kAllEarlier{{1, 0}, {2, 0}, {2, 1}};
const Cells kNeighbours{{1, 0}, {2, 1}};
const LeakExpectation kNone{"", Cells{}, 0};

auto on_probe(void (*step)(Probe&, const Sequences&), const LeakExpectation& expected,
              const LeakOptions& options = {}) {
  return [=] { return detail::leak_panel(measure_leaks(step, kLengths, options), expected); };
}

auto on_mixer(Mixer::Layer layer, bool marked, const LeakExpectation& expected) {
  return [=] {
    Mixer model(layer);
    const auto step = [&](const Sequences& sequences) {
      const LaidOut pack = one_pack(sequences);
      model.loss(pack.ids, pack.labels, marked ? pack.documents : torch::Tensor()).backward();
    };
    const LeakReport report =
        measure_leaks({model, "embedding", "norm"}, step, kLengths, {.token_map = !marked});
    return detail::leak_panel(report, expected);
  };
}

const Register registered(
    500, {right("leak-right-padded", "Padded on the right", on_probe(right_padded, kNone)),
          right("leak-left-padded", "Padded on the left", on_probe(left_padded, kNone)),
          right("leak-positions", "Packed, restarting position ids",
                on_probe(restarting_positions, kNone)),
          right("leak-block-mask", "Packed, block-diagonal mask", on_probe(block_mask, kNone)),
          right("leak-cumulative-lengths", "Packed, cumulative lengths",
                on_probe(cumulative_lengths, kNone)),
          right("leak-declared", "Packed, documents meant to attend",
                on_probe(no_boundaries, {"", kAllEarlier}, {.documents_attend = true})),
          right("leak-convolution-reset", "Convolution that stops at boundaries",
                on_mixer(Mixer::Layer::convolution, true, kNone)),
          right("leak-recurrence-reset", "Recurrence reset at boundaries",
                on_mixer(Mixer::Layer::recurrence, true, kNone)),

          wrong("leak-no-boundaries", "Packed with no boundaries",
                on_probe(no_boundaries, {"no-boundaries", kAllEarlier, 12})),
          wrong("leak-all-ones-mask", "Restarting ids under an all-ones mask",
                on_probe(positions_under_ones, {"mask-overrides-positions", kAllEarlier, 12})),
          wrong("leak-numbered-mask", "Document numbers kept as the mask",
                on_probe(document_numbers_as_mask, {"mask-overrides-positions", kAllEarlier, 12})),
          wrong("leak-mask-off-by-one", "Block mask off by one",
                on_probe(block_mask_off_by_one, {"boundary-off-by-one", kNeighbours, 1})),
          wrong("leak-convolution", "Convolution that ignores boundaries",
                on_mixer(Mixer::Layer::convolution, false,
                         {"short-reach", kNeighbours, Mixer::kTaps - 1})),
          wrong("leak-recurrence", "Recurrence that ignores boundaries",
                on_mixer(Mixer::Layer::recurrence, false, {"whole-pack-reach", kAllEarlier, 12})),
          // Two layers, each of which looks two tokens back.
          wrong("leak-window", "Window built from flat offsets",
                on_probe(window_from_flat_offsets, {"window-crosses-documents", kNeighbours, 4})),
          wrong("leak-non-causal", "Mask that is not causal",
                on_probe(non_causal, {"non-causal", Cells{}})),
          wrong("leak-attended-padding", "Left padding left visible",
                on_probe(padding_sought_on_the_right, {"attended-padding", Cells{}}))});

}  // namespace
}  // namespace xray::scenarios
