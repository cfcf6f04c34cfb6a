#include "xray/updates/update_causes.hpp"

#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray::detail::update_cause {

Cause no_update() {
  return {"no-update", "the probe's weights never changed.",
          "let the loop update the model that it is given, with SGD at a rate above 0."};
}

Cause unknown_rate() {
  return {"unknown-rate", "the loop changed the weights at a learning rate that was not seen.",
          "give the rate of the loop's own SGD in the option lr."};
}

Cause zero_rate() {
  return {"zero-rate", "the learning rate was 0, as at the start of a warm-up, so nothing changed.",
          "turn warm-up off for the measurement."};
}

Cause not_sgd() {
  return {"not-sgd",
          "the change in the weights is no multiple of a gradient, as under Adam or clipping by "
          "value.",
          "use SGD for the measurement, and keep the rest of the loop as it is."};
}

Cause momentum() {
  return {"momentum", "the update holds more than its own gradient, as under momentum.",
          "set momentum to 0 for the measurement."};
}

Cause changed_without_gradient() {
  return {
      "weights-changed", "the probe's weights changed although no backward pass had run.",
      "do not initialise or load the model, or swap in averaged weights, during the measurement."};
}

Cause copy_too_coarse() {
  return {
      "too-coarse",
      "the loop's copy of the weights holds earlier updates, and their rounding hides this one.",
      "measure fewer updates, or keep the copy in a finer type."};
}

Cause underflow() {
  return {"too-coarse", "at this learning rate, the update underflows in float16 weights.",
          "measure with a learning rate near 1."};
}

Cause not_reduced_yet() {
  return {"optimizer-not-seen",
          "the optimizer was not seen, and a rank's backward passes hold only its own gradient.",
          "step the optimizer that the measurement watches, or judge the update alone."};
}

Cause replaced_parameters() {
  return {"replaced-parameters",
          "the step put other tensors in the place of the probe's embedding or head, as FSDP does, "
          "so their change cannot be followed.",
          "measure the update without that wrapper, or the gradient alone with xray."};
}

Cause optimizer_in_backward(int updates) {
  return {"optimizer-in-backward",
          text("the optimizer steps inside each backward pass, so accumulation does nothing: ",
               updates, " micro-batches made ", updates, " updates."),
          "use optimizer hooks without accumulation, or let them step only in the last "
          "micro-batch of an update."};
}

Cause short_window(int microbatches, int window) {
  return {"short-window",
          text("a window of ", counted(microbatches, "micro-batch", "micro-batches"),
               " is divided like the full ones of ", window, "."),
          "divide by what the window really holds, which is less at the end of an epoch."};
}

Cause clipped_inside_accumulation() {
  return {"clipped-inside-accumulation",
          "the gradient is clipped or rescaled between micro-batches, so they count unequally.",
          "clip once per update, after the last micro-batch."};
}

Cause one_microbatch_only(bool first, int microbatches) {
  return {first ? "first-microbatch-only" : "last-microbatch-only",
          text("all ", microbatches, " micro-batches ran backward, but only the ",
               first ? "first" : "last", " one reaches the weights."),
          first ? "add each micro-batch's gradient to the copy that the optimizer uses, or copy "
                  "the sum after the last one."
                : "clear the gradient, and any buffer that holds it, once per update and not once "
                  "per micro-batch."};
}

Cause head_update() {
  return {
      "head-update",
      "the head does not move by its gradient times the learning rate, as the embedding does.",
      "give the optimizer every trainable parameter. An optimizer that the measurement does not "
      "see must use one rate for all of them."};
}

Cause uneven_ranks() {
  return {"ranks-disagree",
          "some ranks made more updates than others, so the replicas drift apart.",
          "step on every rank in every window, even on one that has run out of sequences."};
}

Cause declared_rate(double factor) {
  return {"update-factor",
          text("the backward passes are right, but the update is ", rounded(factor, 4),
               " times their sum at the declared learning rate."),
          "check that the option lr is the loop's rate, without Nesterov momentum. If it is, look "
          "for a factor that is applied after backward."};
}

Cause stale_gradient(const std::vector<int>& sequences) {
  return {"stale-gradient",
          text("the update holds an earlier gradient too: that of sequence",
               sequences.size() == 1 ? " " : "s ", listed(sequences), "."),
          "clear the gradient, and any buffer that holds it, after each update."};
}

Cause low_precision_accumulator(std::optional<Precision> type) {
  const std::string what =
      type ? text("the gradient is summed or kept in ", facts(*type).name,
                  ". Under nearest rounding, such a sum stops growing after about ",
                  1 / facts(*type).roundoff, " like terms, and loses the later micro-batches.")
           : "the gradient is rounded after the backward pass, as in a half-precision sum.";
  return {"low-precision-accumulator", what,
          "sum in float32. Or round stochastically, which is right on average, and allow for its "
          "noise with the option tolerance."};
}

}  // namespace xray::detail::update_cause
