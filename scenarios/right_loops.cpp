// Loops that give every target the weight 1/N.
#include <torch/torch.h>

#include "scenarios/collate.hpp"
#include "scenarios/weights.hpp"

namespace xray::scenarios {
namespace {

void one_batch(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  model.loss(batch.ids, batch.labels, {.attention_mask = batch.mask}).backward();
}

void accumulation(Probe& model, const Sequences& sequences) {
  for (const Sequences& micro : chunks(sequences, 2)) {
    const Collated batch = pad(micro);
    const torch::Tensor logits = model.forward(batch.ids, {.attention_mask = batch.mask});
    (token_losses(logits, batch.labels).sum() / count_targets(sequences)).backward();
  }
}

void shuffled(Probe& model, const Sequences& sequences) {
  Sequences order;
  for (const int i : {6, 2, 7, 0, 3, 5, 1, 4}) order.push_back(sequences[i]);
  accumulation(model, order);
}

void clipped_update(Probe& model, const Sequences& sequences, torch::optim::Optimizer& optimizer) {
  accumulation(model, sequences);
  torch::nn::utils::clip_grad_norm_(model.parameters(), 1.0);
  optimizer.step();
  optimizer.zero_grad();
}

void right_padding(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  const torch::Tensor logits = model.forward(batch.ids, {.attention_mask = batch.mask});
  (token_losses(logits, batch.labels).sum() / scored(batch.labels).sum()).backward();
}

void left_padding(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences, Side::left);
  const torch::Tensor labels = batch.labels.masked_fill(batch.positions == 0, kIgnore);
  model.loss(batch.ids, labels, {.attention_mask = batch.mask, .position_ids = batch.positions})
      .backward();
}

void packed(Probe& model, const Sequences& sequences) {
  const Collated batch = pack(sequences);
  const torch::Tensor labels = batch.labels.masked_fill(batch.positions == 0, kIgnore);
  model.loss(batch.ids, labels, {.position_ids = batch.positions}).backward();
}

void masked_prompts(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  const torch::Tensor in_prompt = batch.positions < torch::tensor(kPrompts).unsqueeze(1);
  model.loss(batch.ids, batch.labels.masked_fill(in_prompt, kIgnore)).backward();
}

void chunked_loss(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  const auto hidden = model.hidden_states(batch.ids).slice(1, 0, -1).flatten(0, 1).split(16);
  const auto labels = batch.labels.slice(1, 1).flatten().split(16);
  torch::Tensor sum = torch::zeros({});
  for (size_t i = 0; i < hidden.size(); ++i) {
    sum = sum + torch::cross_entropy_loss(model.head(hidden[i]), labels[i], {}, at::Reduction::Sum);
  }
  (sum / count_targets(sequences)).backward();
}

void smoothing(Probe& model, const Sequences& sequences) {
  const Collated batch = pad(sequences);
  (token_losses(model.forward(batch.ids), batch.labels, 0.1).sum() / count_targets(sequences))
      .backward();
}

void added_eos(Probe& model, const Sequences& sequences) {
  Sequences ended = sequences;
  for (auto& sequence : ended) sequence.push_back(kEosId);
  const Collated batch = pad(ended, Side::right, kEosId);
  model.loss(batch.ids, batch.labels, {.attention_mask = batch.mask}).backward();
}

Scenario token_mean(const char* id, const char* title, const Step& step,
                    const Options& options = {}, const Lengths& lengths = kLengths) {
  return right(id, title, against_token_mean(step, {}, options, lengths));
}

const Register registered(
    10,
    {token_mean("one-batch", "One batch and the model's own loss", one_batch),
     token_mean("accumulation", "4 micro-batches, each divided by the whole count", accumulation),
     token_mean("shuffled", "Accumulation over shuffled sequences", shuffled),
     token_mean("clipped-update", "Accumulation, clipping and an optimizer step", clipped_update),
     token_mean("right-padding", "Padding on the right, masked by position", right_padding),
     token_mean("left-padding", "Padding on the left, with first labels masked", left_padding),
     token_mean("packed", "One packed row, with no target across a boundary", packed),
     token_mean("masked-prompts", "Completions only", masked_prompts, {.prompts = kPrompts}),
     token_mean("chunked-loss", "The head and the loss, 16 positions at a time", chunked_loss),
     token_mean("bfloat16", "Accumulation in bfloat16", accumulation, {.dtype = torch::kBFloat16}),
     token_mean("autocast", "Accumulation under autocast", accumulation,
                {.autocast = torch::kBFloat16}),
     token_mean("declared-smoothing", "Label smoothing 0.1, declared", smoothing,
                {.label_smoothing = 0.1}),
     token_mean("added-eos", "An added EOS that also pads, masked by position", added_eos,
                {.adds_eos = true}),
     token_mean("long-sequences", "Accumulation over 1,000 tokens with reused ids", accumulation,
                {}, {40, 310, 25, 180, 95, 12, 270, 68})});

}  // namespace
}  // namespace xray::scenarios
