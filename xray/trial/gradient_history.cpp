#include "xray/trial/gradient_history.hpp"

namespace xray::detail {

using Kind = GradientChange::Kind;

Kind GradientHistory::see(const Matrices& sample) {
  const GradientChange of_head = head_.see(sample.head);
  const GradientChange of_embedding = embedding_.see(sample.embedding);
  // A rank's shard of the embedding may have no gradient, while that of the head always has.
  const bool has_both = embedding_.has_gradient() && head_.has_gradient();
  const bool by_head = !embedding_.has_gradient() && of_embedding.kind != Kind::cleared;
  const GradientChange& change = by_head ? of_head : of_embedding;

  GradientHandling& handling = current();
  for (const Kind kind : {of_head.kind, of_embedding.kind}) {
    handling.touched |= kind == Kind::scaled || kind == Kind::clipped_by_value;
    handling.clipped_by_value |= kind == Kind::clipped_by_value && !embedding_stepped_;
    handling.opaque |= kind == Kind::other;
  }
  if (has_both && !head_stepped_) handling.head_over_embedding *= of_head.factor;
  if (has_both && !embedding_stepped_) handling.head_over_embedding /= of_embedding.factor;
  if (embedding_stepped_) {
    handling.after_step *= change.factor;
  } else if (change.kind == Kind::other) {
    grew();
  } else if (change.factor != 1) {
    scaled(change.factor);
  }
  return change.kind;
}

Kind GradientHistory::accept(const Matrices& sample) {
  const Kind of_head = head_.see(sample.head).kind;
  const Kind of_embedding = embedding_.see(sample.embedding).kind;
  return of_embedding == Kind::none && !embedding_.has_gradient() ? of_head : of_embedding;
}

void GradientHistory::grew() {
  if (embedding_stepped_) all_.emplace_back();
  embedding_stepped_ = head_stepped_ = false;
  GradientHandling& handling = current();
  for (const double factor : handling.factors) handling.before_complete *= factor;
  handling.factors.clear();
  handling.clipped_by_value = false;
  handling.head_over_embedding = 1;
}

void GradientHistory::scaled(double factor) { current().factors.push_back(factor); }

void GradientHistory::stepped(bool embedding, bool head) {
  embedding_stepped_ |= embedding;
  head_stepped_ |= head;
}

}  // namespace xray::detail
