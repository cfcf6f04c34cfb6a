// Loops that lose targets, or train tokens that are none.
#include <torch/torch.h>

#include "scenarios/collate.hpp"
#include "scenarios/weights.hpp"

namespace xray::scenarios {
namespace {

void dropped_microbatches(Probe& model, const Sequences& sequences) {
  bool first = true;
  for (const Sequences& micro : chunks(sequences, 2)) {
    const Collated batch = pad(micro);
    const torch::Tensor loss = model.loss(batch.ids, batch.labels, {}, count_targets(sequences));
    if (std::exchange(first, false)) loss.backward();
  }
}

void double_shift(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  model.loss(batch.ids.slice(1, 0, -1), batch.labels.slice(1, 1)).backward();
}

void missing_shift(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  torch::cross_entropy_loss(model.forward(batch.ids).flatten(0, 1), batch.labels.flatten())
      .backward();
}

void pad_is_eos(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences, Side::right, kEosId);
  model.loss(batch.ids, batch.ids.masked_fill(batch.ids == kEosId, kIgnore)).backward();
}

/// [rows, length]: true at completion tokens, if the padding is on the right.
torch::Tensor completion_mask(const Sequences& sequences) {
  const Collated batch = pad(sequences);
  return (batch.positions >= torch::tensor(kPrompts).unsqueeze(1)) & (batch.mask == 1);
}

void mask_shifted_twice(Probe& model, const Sequences& sequences) {
  const torch::Tensor ids = pad(sequences).ids;
  model.loss(ids, ids.masked_fill(~completion_mask(sequences).roll(-1, 1), kIgnore)).backward();
}

void mask_before_left_padding(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences, Side::left);
  model.loss(batch.ids, batch.labels.masked_fill(~completion_mask(sequences), kIgnore)).backward();
}

void left_pad_predicts_first(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences, Side::left);
  model.loss(batch.ids, batch.labels, {.attention_mask = batch.mask}).backward();
}

void across_boundaries(Probe& model, const Sequences& sequences) {
  const Collated batch = pack(sequences);
  model.loss(batch.ids, batch.labels, {.position_ids = batch.positions}).backward();
}

void padding_scored(Probe& model, const Sequences& sequences) {
  const torch::Tensor ids = pad(sequences).ids;
  model.loss(ids, ids).backward();
}

void prompts_trained(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  model.loss(batch.ids, batch.labels).backward();
}

Weights no_weights() {
  Weights weights;
  for (const int targets : kTargets) weights.emplace_back(targets, 0.0);
  return weights;
}

/// Each last target is lost. Each prompt's last token takes its place, unless it is the first
/// token.
Weights mask_one_early() {
  const int gained = std::ranges::count_if(kPrompts, [](int prompt) { return prompt > 1; });
  Weights weights = intended::fixed_denominator(kCompletions, 31 - 8 + gained);
  for (auto& row : weights) row.back() = 0;
  return weights;
}

/// Token t stands at column t + pads, and is trained if that column is in [prompt, length).
Weights mask_displaced() {
  Weights weights;
  int trained = 0;
  for (size_t i = 0; i < kLengths.size(); ++i) {
    auto& row = weights.emplace_back();
    for (int t = 0; t < kLengths[i]; ++t) {
      const int column = t + 12 - kLengths[i];
      const bool covered = column >= kPrompts[i] && column < kLengths[i];
      trained += covered;
      if (t >= kPrompts[i]) row.push_back(covered);
    }
  }
  for (auto& row : weights) {
    for (double& weight : row) weight /= trained;
  }
  return weights;
}

const Register registered(
    30,
    {wrong("dropped-microbatches", "Only the first micro-batch reaches the gradient",
           against_token_mean(dropped_microbatches,
                              {"dropped-sequences", intended::first_microbatch_only(
                                                        kTargets, intended::microbatches(8, 2))})),
     wrong("double-shift", "The collator shifts the labels, and the loss does again",
           against_token_mean(double_shift, {"double-shift", no_weights()})),
     wrong("missing-shift", "Nobody shifts the labels",
           against_token_mean(missing_shift, {"missing-shift", no_weights()})),
     wrong("pad-is-eos", "EOS doubles as padding, and labels are masked by id",
           against_token_mean(pad_is_eos,
                              {"lost-eos", intended::labels_equal_to_pad_masked(kTargets)},
                              {.ends_with_eos = true})),
     wrong("mask-shifted-twice", "The dataset shifts the mask, and the trainer does again",
           against_token_mean(mask_shifted_twice, {"mask-shifted", mask_one_early()},
                              {.prompts = kPrompts})),
     wrong("mask-before-left-padding", "A mask of unpadded text meets left-padded ids",
           against_token_mean(mask_before_left_padding, {"mask-displaced", mask_displaced()},
                              {.prompts = kPrompts})),
     wrong("left-pad-predicts-first", "Under left padding, first labels are not masked",
           against_token_mean(left_pad_predicts_first,
                              {"left-padding", intended::fixed_denominator(kTargets, 48 + 7)})),
     wrong("across-boundaries", "A packed sequence predicts the next one's first token",
           against_token_mean(across_boundaries,
                              {"boundary-targets", intended::fixed_denominator(kTargets, 48 + 7)})),
     wrong("padding-scored", "The padded ids are used as labels",
           against_token_mean(padding_scored,
                              {"padding-targets", intended::fixed_denominator(kTargets, 8 * 11)})),
     wrong("prompts-trained", "The prompt mask is never applied",
           against_token_mean(prompts_trained,
                              {"trained-prompts", intended::fixed_denominator(kCompletions, 48)},
                              {.prompts = kPrompts}))});

}  // namespace
}  // namespace xray::scenarios
