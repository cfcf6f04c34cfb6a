// Data-parallel loops, each on real processes.
#include "scenarios/collate.hpp"
#include "scenarios/scenario.hpp"
#include "token_xray/token_xray.hpp"
#include "xray/verdict/objectives.hpp"

namespace xray::scenarios {
namespace {

/// Right-padded ids, and the label of each position: the next id, or kIgnore.
struct Rows {
  torch::Tensor ids;
  torch::Tensor labels;

  double targets() const { return labels.ne(kIgnore).sum().item<double>(); }
};

Rows collate(const Sequences& sequences) {
  const Collated batch = pad(sequences);
  return {batch.ids, torch::constant_pad_nd(batch.labels.slice(1, 1), {0, 1}, kIgnore)};
}

Rows own_rows(const Sequences& all, const Rank& rank) { return collate(rank.microbatches(all)[0]); }

template <class Model>
torch::Tensor loss_of(Model& model, const Rows& rows, at::Reduction::Reduction reduction) {
  return torch::cross_entropy_loss(model.forward(rows.ids).flatten(0, 1), rows.labels.flatten(), {},
                                   reduction);
}
using at::Reduction::Mean;
using at::Reduction::Sum;

void token_mean(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  std::vector<Rows> batches;
  double targets = 0;
  for (const Sequences& microbatch : rank.microbatches(all)) {
    targets += batches.emplace_back(collate(microbatch)).targets();
  }
  targets = rank.sum(targets);
  for (const Rows& rows : batches) {
    const auto guard = ddp.no_sync(&rows != &batches.back());
    (loss_of(ddp, rows, Sum) * rank.world() / targets).backward();
  }
}

void per_rank_mean(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  loss_of(ddp, own_rows(all, rank), Mean).backward();
}

void no_world_factor(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  const Rows rows = own_rows(all, rank);
  const double targets = rank.sum(rows.targets());
  (loss_of(ddp, rows, Sum) / targets).backward();
}

void world_factor_twice(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  const Rows rows = own_rows(all, rank);
  const double targets_per_rank = rank.sum(rows.targets()) / rank.world();
  (loss_of(ddp, rows, Sum) * rank.world() / targets_per_rank).backward();
}

void unwrapped_forward(Probe& model, const Sequences& all, Rank& rank) {
  const Ddp ddp(model, rank);
  const Rows rows = own_rows(all, rank);
  const double targets = rank.sum(rows.targets());
  (loss_of(model, rows, Sum) * rank.world() / targets).backward();
}

void divided_after_reduction(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  const Rows rows = own_rows(all, rank);
  loss_of(ddp, rows, Sum).backward();
  for (const torch::Tensor& parameter : model.parameters()) {
    if (parameter.grad().defined()) parameter.grad().div_(rows.targets());
  }
}

/// On 3 ranks, the sampler fills the last rank's last slot with a copy of sequence 0.
Rows with_copy_masked(const Rows& rows, const Rank& rank) {
  const torch::Tensor labels = rows.labels.clone();
  if (rank.index() == 2) labels[-1].fill_(kIgnore);
  return {rows.ids, labels};
}

void copy_masked(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  const Rows rows = with_copy_masked(own_rows(all, rank), rank);
  const double targets = rank.sum(rows.targets());
  (loss_of(ddp, rows, Sum) * rank.world() / targets).backward();
}

void copy_masked_but_counted(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  const Rows rows = own_rows(all, rank);
  const double targets = rank.sum(rows.targets());
  (loss_of(ddp, with_copy_masked(rows, rank), Sum) * rank.world() / targets).backward();
}

constexpr int kShardWidth = 10;

/// Each rank takes some columns of every row, as under context parallelism.
Rows own_shard(const Sequences& sequences, const Rank& rank) {
  const Rows rows = collate(sequences);
  const int64_t first = rank.index() % 2 * kShardWidth;
  const int64_t end = first + kShardWidth;
  return {rows.ids.slice(1, first, end), rows.labels.slice(1, first, end)};
}

void shards_with_global_count(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  const Rows shard = own_shard(all, rank);
  const double targets = rank.sum(shard.targets());
  (loss_of(ddp, shard, Sum) * rank.world() / targets).backward();
}

void shards_with_own_counts(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  loss_of(ddp, own_shard(all, rank), Mean).backward();
}

/// Two replicas of two shards each, and two micro-batches of one sequence in each replica.
void accumulated_shards_with_own_counts(Probe& model, const Sequences& all, Rank& rank) {
  Ddp ddp(model, rank);
  for (const int k : {0, 1}) {
    const auto guard = ddp.no_sync(k == 0);
    (loss_of(ddp, own_shard({all[rank.index() / 2 * 2 + k]}, rank), Mean) / 2).backward();
  }
}

// The default lengths have these 31 targets, and the two ranks hold 7 and 24 of them by default.
const std::vector<int> kTargets{2, 1, 3, 19, 1, 2, 1, 2};
const Split kAlternating{{{0, 2, 4, 6}}, {{1, 3, 5, 7}}};

/// One weight on the sequences of rank 0, and another elsewhere.
Weights on_rank_0(double own, double elsewhere) {
  Weights weights;
  for (size_t i = 0; i < kTargets.size(); ++i) {
    weights.emplace_back(kTargets[i], i % 2 == 0 ? own : elsewhere);
  }
  return weights;
}

/// w = 1 / (2 · targets in the shard). The second shard holds 9, all of sequence 3.
Weights shard_means() {
  Weights weights = intended::fixed_denominator(kTargets, 2 * 22);
  std::fill(weights[3].begin() + kShardWidth, weights[3].end(), 1. / (2 * 9));
  return weights;
}

// Each fills its first shard, and leaves 1, 9, 4 and 6 targets to its second.
const Lengths kShardedLengths{12, 20, 15, 17};

/// w = 1 / (2 micro-batches · 2 replicas · 2 shards · targets in the shard).
Weights accumulated_shard_means() {
  Weights weights;
  for (const int rest : {1, 9, 4, 6}) {
    weights.emplace_back(kShardWidth, 1. / (8 * kShardWidth));
    weights.back().resize(kShardWidth + rest, 1. / (8 * rest));
  }
  return weights;
}

struct Case {
  void (*step)(Probe&, const Sequences&, Rank&);
  Ranks ranks{};
  detail::Expectation expected{};
  Lengths lengths = default_lengths();
  /// Words that a blind spot of the pass must hold.
  std::string blind_spot{};

  detail::Panel operator()() const {
    const Report report = measure_ddp(step, lengths, ranks);
    detail::Panel panel = weight_panel(report, detail::token_mean_objective(report), expected);
    const auto names_it = [&](const std::string& spot) {
      return spot.find(blind_spot) != spot.npos;
    };
    if (!blind_spot.empty() &&
        std::ranges::none_of(check_token_mean(report).blind_spots, names_it)) {
      panel.surprise = "the pass does not name its blind spot";
    }
    return panel;
  }
};

std::vector<Scenario> right_loops() {
  std::vector<Scenario> scenarios;
  const auto add = [&](const std::string& id, const std::string& title, const Case& run) {
    scenarios.push_back(right("ddp-" + id, title, run));
  };
  add("token-mean-1", "token mean on 1 rank", {token_mean, {.world = 1}});
  // The largest world comes first, so that the shared ranks all start at once.
  for (const int world : {8, 3, 2}) {
    const std::string w = std::to_string(world);
    add("token-mean-" + w + "-uneven", "token mean on " + w + " ranks, uneven split",
        {token_mean, {.world = world}});
    add("token-mean-" + w + "-even", "token mean on " + w + " ranks, even split",
        {token_mean, {.world = world}, {}, std::vector(24, 4)});
  }
  add("no-sync", "token mean on ranks with 1 and 3 micro-batches",
      {token_mean, {.split = {{{3}}, {{0, 1}, {2, 4}, {5, 6, 7}}}}});
  add("empty-rank", "token mean with a rank that has no targets",
      {token_mean, {.split = {{{0, 2}}, {{1}}}}, {}, {5, 1, 9}});
  add("copy-masked", "the copy that fills 3 ranks is masked and not counted",
      {copy_masked, {.split = intended::distributed_sampler(8, 3, {.batch_size = 3})}});
  add("shards", "sequence shards with the global count", {shards_with_global_count});
  return scenarios;
}

std::vector<Scenario> wrong_loops() {
  using namespace intended;
  std::vector<Scenario> scenarios;
  const auto add = [&](const std::string& id, const std::string& title, const Case& run) {
    scenarios.push_back(wrong("ddp-" + id, title, run));
  };
  add("per-rank-mean", "each rank divides by its own count",
      {scenarios::per_rank_mean, {}, {"per-rank-mean", on_rank_0(1. / (2 * 7), 1. / (2 * 24))}});
  add("per-rank-mean-equal", "the same on ranks with equal counts: a blind spot",
      {scenarios::per_rank_mean, {}, {}, {3, 5, 9, 7}, "rank"});
  add("per-rank-mean-empty-rank", "the same with a rank that has no targets",
      {scenarios::per_rank_mean,
       {.world = 3},
       {"per-rank-mean", Weights{std::vector(4, 1. / (3 * 4)), {}, std::vector(8, 1. / (3 * 8))}},
       {5, 1, 9}});
  add("no-world-factor", "the average over ranks is not undone",
      {no_world_factor, {.world = 3}, {"world-factor", fixed_denominator(kTargets, 3 * 31)}});
  add("world-factor-twice", "the average over ranks is undone twice",
      {world_factor_twice, {.world = 3}, {"world-factor", fixed_denominator(kTargets, 31. / 3)}});
  add("sampler-padding", "the sampler repeats a sample to fill 3 ranks",
      {scenarios::token_mean,
       {.split = distributed_sampler(8, 3)},
       {"repeated-sequences", with_multiplicity(kTargets, {2, 1, 1, 1, 1, 1, 1, 1})}});
  add("copy-counted", "that copy is masked, but counted",
      {copy_masked_but_counted,
       {.split = distributed_sampler(8, 3, {.batch_size = 3})},
       {"count-includes-copies", fixed_denominator(kTargets, 31 + 2)}});
  add("same-data", "every rank takes rank 0's data",
      {scenarios::token_mean,
       {.split = Split(2, kAlternating[0])},
       {"same-data-on-every-rank", on_rank_0(1. / 7, 0)}});
  add("never-reduced", "the forward pass goes round the DDP wrapper",
      {unwrapped_forward, {}, {"never-reduced", on_rank_0(2. / 31, 0)}});
  add("divided-after", "each rank divides the reduced gradient by its own count",
      {divided_after_reduction, {}, {"ranks-disagree", fixed_denominator(kTargets, 2 * 7)}});
  add("shard-mean", "each sequence shard divides by its own count",
      {shards_with_own_counts, {}, {"shard-mean", shard_means()}});
  add("shard-mean-accumulated", "the same with 2 replicas and 2 micro-batches",
      {accumulated_shards_with_own_counts,
       {.world = 4},
       {"shard-mean", accumulated_shard_means()},
       kShardedLengths});
  return scenarios;
}

const Register right_registered(40, right_loops());
const Register wrong_registered(41, wrong_loops());

}  // namespace
}  // namespace xray::scenarios
