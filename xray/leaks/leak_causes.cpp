#include "xray/leaks/leak_causes.hpp"

#include <algorithm>
#include <utility>

#include "xray/support/format.hpp"
#include "xray/support/require.hpp"

namespace xray::detail {
namespace {

constexpr std::string_view kOrDeclare =
    " If documents are meant to see each other, declare it with documents_attend.";
constexpr std::string_view kOrBos = " If it is a BOS token, declare it with adds_bos and bos_id.";

}  // namespace

LeakEvidence::Fault LeakEvidence::boundary_fault(const Rows& rows, std::span<const int> in_row,
                                                 int room) {
  const Marks& marks = rows.marks;
  if (!marks.seen) return Fault::unseen_marks;
  const int start = in_row.front();
  const int column = start % rows.length;
  // A start that is marked one token away is misplaced, unless a one-token neighbour starts there.
  const auto beside = [&](const auto& starts_at) {
    return (room > 1 && starts_at(start - 1)) || (in_row.size() > 1 && starts_at(start + 1));
  };
  const auto listed = [&](int place) {
    return std::ranges::binary_search(marks.cumulative_lengths, place);
  };
  const auto restarts = [&](int place) {
    return !marks.positions.empty() && marks.positions[place] != marks.positions[place - 1] + 1;
  };

  if (listed(start)) return Fault::marks_ignored;
  if (!marks.first_key.empty()) {
    int64_t first = column;
    for (const int place : in_row) first = std::min(first, marks.first_key[place]);
    if (first == column) return Fault::marks_ignored;
    const bool late = in_row.size() > 1 && marks.first_key[start + 1] == column + 1;
    return late || (room > 1 && first == column - 1) ? Fault::off_by_one : Fault::mask_crosses;
  }
  if (beside(listed)) return Fault::off_by_one;
  if (column > 0 && restarts(start)) {
    if (!marks.attention) return Fault::marks_ignored;
    if (!marks.real.empty()) return Fault::mask_overrides;
    return marks.cache ? Fault::cache_overrides : Fault::marks_ignored;
  }
  return beside(restarts) ? Fault::off_by_one : Fault::unmarked;
}

void LeakEvidence::note_crossing(const Rows& rows, int reader, std::span<const int> in_row,
                                 int place) {
  const Example example{reader, rows.owner[place]};
  if (in_row.empty() || place > in_row.back()) {
    faults_.try_emplace(in_row.empty() ? Fault::across_rows : Fault::later_document, example);
    return;
  }
  const int start = in_row.front();
  back_.reached = std::max(back_.reached, start - place);
  if (std::exchange(examined_, {&rows, start}) == std::pair{&rows, start}) return;

  int first = start - start % rows.length;
  while (rows.owner[first] == kNobody) ++first;
  back_.room = std::max(back_.room, start - first);
  const Fault fault = boundary_fault(rows, in_row, start - first);
  if (rows.marks.stateful) faults_.try_emplace(Fault::stateful_layer, example);
  if (!rows.marks.stateful || fault != Fault::marks_ignored) faults_.try_emplace(fault, example);
}

void LeakEvidence::note_carried(int reader, int source) {
  faults_.try_emplace(Fault::carried, Example{reader, source});
}

void LeakEvidence::note_padding(const Rows& rows, int place, int reader) {
  const Marks& marks = rows.marks;
  Fault fault = Fault::unmasked_padding;
  if (!marks.seen) {
    fault = Fault::unseen_padding;
  } else if (!marks.real.empty()) {
    fault = marks.real[place] == 0 ? Fault::padding_mask_ignored : Fault::padding_marked_real;
  } else if (!marks.first_key.empty()) {
    fault = marks.stateful ? Fault::padding_mask_ignored : Fault::padding_marked_real;
  }
  faults_.try_emplace(fault, Example{reader, rows.ids[place]});
}

void LeakEvidence::note_future(int reader, int ahead, int room) {
  faults_.try_emplace(Fault::future, Example{reader, reader});
  ahead_ = {std::max({ahead_.reached, ahead, 1}), std::max(ahead_.room, room)};
}

std::vector<Cause> LeakEvidence::causes() const {
  std::vector<Cause> causes;
  for (const auto& [fault, example] : faults_) {
    // A model that sees the future also sees later documents.
    if (fault == Fault::later_document && faults_.contains(Fault::future)) continue;
    Cause cause = cause_of(fault, example);
    if (std::ranges::count(causes, cause.id, &Cause::id) == 0) causes.push_back(std::move(cause));
  }
  return causes;
}

bool LeakEvidence::depends_on_kernel() const {
  return !faults_.empty() && std::ranges::all_of(faults_, [](const auto& found) {
    return found.first == Fault::mask_overrides || found.first == Fault::cache_overrides ||
           found.first == Fault::marks_ignored;
  });
}

Cause LeakEvidence::cause_of(Fault fault, const Example& example) const {
  const std::string crossing =
      text("sequence ", example.reader, " reaches sequence ", example.source);
  const std::string padding =
      text("sequence ", example.reader, " reaches padding (id ", example.source, ")");
  const std::string extent =
      back_.is_limited()
          ? text("leaks go back at most ", counted(back_.reached, "token"), " of ", back_.room)
          : std::string("leaks go back through the whole pack");
  const std::string seen = text(": ", crossing, ", and ", extent, ".");

  switch (fault) {
    case Fault::future:
      if (ahead_.is_limited()) {
        return {
            "look-ahead",
            text("a loss in sequence ", example.reader, " depends on later tokens, at most ",
                 counted(ahead_.reached, "token"), " ahead, so the model can read its own labels."),
            "let a query see keys up to its own column and no further (tril with diagonal 0), "
            "and pad convolutions on the left only."};
      }
      return {"non-causal",
              text("attention is not causal: a loss in sequence ", example.reader,
                   " depends on later tokens up to the end, so the model can read its own labels."),
              "combine your mask with a lower triangle; a mask of queries by keys replaces the "
              "causal one. In a model's config, check is_causal and is_decoder."};
    case Fault::across_rows:
      return {"across-rows", text("rows of the batch are mixed: ", crossing, " in another row."),
              "look for statistics over the batch, such as a batch norm, and for a reshape that "
              "joins rows before a layer that mixes tokens."};
    case Fault::carried:
      return {"carried-state",
              text("state is carried between forward passes: ", crossing, " in an earlier pass."),
              "start each micro-batch with an empty cache and a fresh recurrent state."};
    case Fault::unmarked:
      return {"no-boundaries",
              text("sequences share a row, and nothing tells the model where each starts", seen),
              text("pass position ids that restart at each document and no attention mask, or a "
                   "block-diagonal mask, or cumulative lengths.",
                   kOrDeclare)};
    case Fault::mask_overrides:
      return {"mask-overrides-positions",
              text("the position ids restart, but beside a padding mask, even one of all ones, "
                   "they do not separate documents",
                   seen),
              "leave the attention mask out for packed rows, or pass a block-diagonal one."};
    case Fault::cache_overrides:
      return {"cache-overrides-positions",
              text("the position ids restart, but while a key-value cache is in use they do not "
                   "separate documents",
                   seen),
              "pass use_cache=False, or set it in the model's config."};
    case Fault::mask_crosses:
      if (back_.is_limited()) {
        return {"window-crosses-documents",
                text("the mask's window goes on across a document's start", seen),
                "combine the window with a test that query and key are in the same document."};
      }
      return {"mask-crosses-documents",
              text("the attention mask lets a query see earlier documents", seen),
              text("allow a key only in the query's own document. A floating mask is added to the "
                   "scores, so it needs 0 and -inf, not 1 and 0.",
                   kOrDeclare)};
    case Fault::off_by_one:
      return {"boundary-off-by-one",
              text("a document's start is marked one token early or late: ", crossing, "."),
              "start each document at the sum of the lengths before it; an EOS belongs to the "
              "document that it ends."};
    case Fault::stateful_layer:
      if (back_.is_limited()) {
        return {"convolution-crosses-documents",
                text("a convolution or other local layer ignores document boundaries", seen),
                "give that layer the boundaries (seq_idx or cumulative lengths) in a kernel that "
                "honours them, or pad instead of packing."};
      }
      return {"state-crosses-documents",
              text("a recurrent or state-space layer keeps its state between documents", seen),
              "give that layer the boundaries (seq_idx or cumulative lengths) in a kernel that "
              "honours them, or pad instead of packing. Masks and position ids do not reset it."};
    case Fault::marks_ignored:
      return {"boundaries-ignored",
              text("the boundaries are marked, but some layer does not use the marks", seen),
              "mark them in a way that this model and attention kernel read, such as a "
              "block-diagonal mask, or pad instead of packing."};
    case Fault::unseen_marks:
      if (back_.is_limited()) {
        return {"short-reach",
                text("a convolution, a window or a misplaced boundary crosses documents", seen),
                "mask each tap or key that lies before the start of the current document."};
      }
      return {"whole-pack-reach", text("attention or a recurrence runs on across documents", seen),
              text("mask attention by document, and reset any state at each document's start.",
                   kOrDeclare)};
    case Fault::later_document:
      return {"later-document", text(crossing, ", which comes after it in the row."),
              "let a query see keys up to its own column and no further."};
    case Fault::unmasked_padding:
      return {"attended-padding", text(padding, ", and the model was given no attention mask."),
              text("pass a mask that is 0 at padding, or pad on the right.", kOrBos)};
    case Fault::padding_marked_real:
      return {"attended-padding", text(padding, ", which the attention mask leaves visible."),
              text("build the mask from the lengths, on the side where the padding is.", kOrBos)};
    case Fault::padding_mask_ignored:
      return {"padding-mask-ignored", text(padding, ", although the attention mask hides it."),
              "pad on the right, or zero the padding before each convolution and recurrence."};
    case Fault::unseen_padding:
      break;
  }
  return {"attended-padding", text(padding, "."),
          text("hide padding from every layer that mixes tokens, or pad on the right.", kOrBos)};
}

namespace leak_cause {

Cause no_signal() {
  return {"no-gradient", "no sequence's loss sent any gradient to the final hidden state.",
          "run the given sequences through the given model, keep some labels, and call backward."};
}

Cause one_sender(int sequence) {
  return {"one-sequence-trained",
          text("only sequence ", sequence, " sent a gradient, so the others could show no leak."),
          "train on at least two sequences of two or more tokens."};
}

Cause one_sender_per_rank() {
  return {"one-sequence-trained",
          "no rank trained on more than one sequence, so none could leak into another.",
          "give more lengths, so that a rank gets at least two sequences."};
}

Cause no_mixing() {
  return {"no-mixing", "no gradient passed from any token to another, so no leak could have shown.",
          "turn on the layers that mix tokens: give frozen weights and gates values other than "
          "zero, and do not detach keys, values or states."};
}

Cause too_short() {
  return {"no-mixing",
          "no sequence has a loss beyond its first token, so nothing shows that tokens can reach "
          "each other at all.",
          "train on a sequence of three or more tokens."};
}

Cause detached_cache(int sequence) {
  return {"detached-cache",
          text("sequence ", sequence,
               " began with a key-value cache that was already filled and carries no gradient, so "
               "it may read other sequences unseen."),
          "start each sequence with an empty cache. If it is meant to read the cache, declare "
          "that with documents_attend."};
}

Cause cut_off(int sequence) {
  return {"embedding-cut-off",
          text("the gradient of sequence ", sequence, " did not come back to its own tokens."),
          "do not detach anything between the embedding and the final hidden state."};
}

Cause untraced() {
  return {
      "untraced-tokens",
      "a final hidden state that was trained does not line up with ids that the model embedded.",
      "give the model input ids, not embeddings that were joined, cut or extended."};
}

Cause unsteady() {
  return {"unsteady-gradient", "backward passes through the same graph disagreed on what it links.",
          "use float32 or float64, and take randomness and gradient clipping out of the layers' "
          "backward passes."};
}

Cause kernel_replaced(const std::string& kernel, const Cause& found) {
  return {"kernel-replaced",
          text(kernel,
               " cannot run here, and may read boundaries that the plain kernel in its "
               "place does not. Under the plain one, ",
               found.text),
          text("to be safe under every kernel, ", found.fix)};
}

}  // namespace leak_cause
}  // namespace xray::detail
