#include "tests/scenarios/random_loop.hpp"

#include <torch/torch.h>

#include <map>
#include <numeric>

#include "probe_model/probe_state.hpp"
#include "probe_model/trial.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/tracing/sequence_finder.hpp"
#include "xray/trial/float32_run.hpp"

namespace random_loop {
namespace {

constexpr int64_t kIgnore = -100;
using Group = std::vector<int>;

/// One micro-batch, flat: each position's input id, its label, and the sequence that owns the
/// label.
struct Rows {
  std::vector<int64_t> ids, labels, owners;
  int64_t count = 0;
};

Rows collate(const Loop& loop, const xray::Sequences& sequences, const Group& group) {
  struct Token {
    int64_t id = xray::kPadId;
    int sequence = -1;
    int position = 0;
    bool last = false;
  };
  std::vector<std::vector<Token>> rows(loop.layout == Loop::packed ? 1 : group.size());
  size_t width = 0;
  for (size_t r = 0; r < group.size(); ++r) {
    auto ids = sequences[group[r]];
    if (loop.options.adds_eos) ids.push_back(xray::kEosId);
    auto& row = rows[r % rows.size()];
    for (int t = 0; t < ids.size(); ++t) row.push_back({ids[t], group[r], t, t + 1 == ids.size()});
    width = std::max(width, row.size());
  }
  const auto is_target = [&](const Token& token) {
    if (token.sequence < 0) return loop.fault == "padding-scored";
    if (token.position == 0) return loop.fault == "first-scored";
    if (token.last && loop.fault == "lost-last") return false;
    const auto& prompts = loop.options.prompts;
    return prompts.empty() || token.position >= prompts[token.sequence] ||
           loop.fault == "prompts-trained";
  };
  const size_t shift = loop.fault == "double-shift" ? 2 : loop.fault == "missing-shift" ? 0 : 1;
  Rows flat{.count = std::ssize(rows)};
  for (auto& row : rows) {
    row.insert(loop.layout == Loop::left ? row.begin() : row.end(), width - row.size(), Token{});
    for (size_t t = 0; t < width; ++t) {
      const bool scored = t + shift < width && is_target(row[t + shift]);
      flat.ids.push_back(row[t].id);
      flat.labels.push_back(scored ? row[t + shift].id : kIgnore);
      flat.owners.push_back(scored ? row[t + shift].sequence : -1);
    }
  }
  return flat;
}

double labels_in(const std::vector<Rows>& passes) {
  double count = 0;
  for (const Rows& rows : passes)
    count += rows.ids.size() - std::ranges::count(rows.labels, kIgnore);
  return count;
}

/// By rank, then by micro-batch.
std::vector<std::vector<Rows>> deal(const Loop& loop, const xray::Sequences& sequences) {
  Group order = loop.order;
  if (loop.fault == "repeated") order.push_back(order[0]);
  std::vector<std::vector<Rows>> dealt(loop.ranks);
  for (int rank = 0; rank < loop.ranks; ++rank) {
    Group group;
    for (size_t i = rank; i < order.size(); i += loop.ranks) {
      group.push_back(order[i]);
      if (group.size() < loop.micro && i + loop.ranks < order.size()) continue;
      dealt[rank].push_back(collate(loop, sequences, std::exchange(group, {})));
    }
  }
  return dealt;
}

/// What a rank multiplies a micro-batch's summed loss by.
double factor(const Loop& loop, const std::vector<std::vector<Rows>>& dealt, int rank,
              size_t pass) {
  double total = 0;
  double positions = 0;
  for (const auto& passes : dealt) {
    total += labels_in(passes);
    for (const Rows& rows : passes) positions += rows.ids.size();
  }
  const double passes = dealt[rank].size();
  const double sequences = loop.lengths.size();
  const auto over = [](double count) { return 1 / std::max(count, 1.0); };
  if (loop.fault == "microbatch-mean") return over(labels_in({dealt[rank][pass]}) * passes);
  if (loop.fault == "per-rank-mean") return over(labels_in(dealt[rank]));
  if (loop.fault == "no-world-factor") return over(total);
  if (loop.fault == "sequence-mean") return loop.ranks / sequences;
  if (loop.fault == "divided-twice") total *= passes;
  if (loop.fault == "count-unshifted") total += sequences;
  if (loop.fault == "count-positions") total = positions;
  if (loop.fault == "scale-off") total /= 1 + loop.amount;
  // The first micro-batch of rank 0 may have no targets, and the fault is then drawn again.
  if (loop.fault == "microbatch-off" && rank == 0 && pass == 0) total /= 1 + loop.amount;
  return loop.ranks * over(total);
}

/// Each position's factor inside the sum: 1 in a right loop.
std::vector<double> shares(const Loop& loop, const Rows& rows, bool& bumped) {
  std::vector<double> all(rows.ids.size(), 1.0);
  for (size_t t = 0; t < all.size(); ++t) {
    if (rows.labels[t] == kIgnore) continue;
    if (loop.fault == "sequence-mean") all[t] /= std::ranges::count(rows.owners, rows.owners[t]);
    if (loop.fault == "one-weight-off" && !std::exchange(bumped, true)) all[t] += loop.amount;
  }
  return all;
}

torch::Tensor summed_loss(const Loop& loop, xray::Probe& model, const Rows& rows,
                          const std::vector<double>& shares) {
  const torch::Tensor ids = torch::tensor(rows.ids).view({rows.count, -1});
  const torch::Tensor labels = torch::tensor(rows.labels);
  const xray::Inputs inputs{.attention_mask = ids != xray::kPadId};
  torch::Tensor logits;
  if (loop.fault == "detached-head") {
    const torch::Tensor hidden = model.hidden_states(ids, inputs);
    logits = torch::linear(hidden, model.head_weight().detach().to(hidden.dtype()));
  } else if (loop.chunk == 0) {
    logits = model.forward(ids, inputs);
  } else {
    auto parts = model.hidden_states(ids, inputs).split(loop.chunk, 1);
    for (torch::Tensor& part : parts) part = model.head(part);
    logits = torch::cat(parts, 1);
  }
  logits = logits.flatten(0, 1);
  if (loop.upcasts) logits = logits.to(torch::promote_types(logits.scalar_type(), torch::kFloat32));
  const double smoothing =
      loop.options.label_smoothing + (loop.fault == "smoothing" ? std::abs(loop.amount) : 0);
  torch::Tensor losses =
      torch::cross_entropy_loss(logits, labels, {}, at::Reduction::None, kIgnore, smoothing);
  if (loop.fault == "z-loss") {
    losses = losses + std::abs(loop.amount) * logits.logsumexp(-1).square() * (labels != kIgnore);
  }
  return (losses * torch::tensor(shares, torch::kFloat64).to(losses.dtype())).sum();
}

double error_of(const Loop& loop, const xray::detail::Trial& trial,
                std::map<std::pair<int, int>, double> trained) {
  const auto& pairs = trial.batch().pairs;
  if (loop.fault == "detached-head") return 1;
  if (loop.fault == "smoothing") return std::abs(loop.amount);
  double error = 0;
  const auto predictions = xray::detail::predictions(trial.planted(), {});
  for (const auto [input, target] : pairs) {
    trained[{input, target}] -= 1.0 / pairs.size();
    if (loop.fault != "z-loss") continue;
    const auto& made = predictions[trial.planted().carrier[input]];
    error = std::max(error, std::abs(2 * loop.amount * made.log_z) * std::ranges::max(made.p));
  }
  for (const auto& [pair, gap] : trained) error = std::max(error, std::abs(gap) * pairs.size());
  return error;
}

}  // namespace

Loop right_loop(std::mt19937_64& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  Loop loop;
  const int longest = std::array{4, 12, 12, 20, 40, 300}[below(6)];
  for (int i = 2 + below(11); i > 0; --i) loop.lengths.push_back(1 + below(longest));
  loop.lengths[0] += 2;
  for (int i = 0; i < loop.lengths.size(); ++i) {
    loop.order.push_back(i);
    std::swap(loop.order[i], loop.order[below(i + 1)]);
  }
  loop.ranks = std::min<int>(std::array{1, 1, 2, 3, 4}[below(5)], loop.lengths.size());
  loop.micro = 1 + below(6);
  loop.layout = std::array{Loop::right, Loop::left, Loop::packed}[below(3)];
  loop.chunk = below(3) == 0 ? 2 + longest / 4 + below(longest) : 0;
  loop.upcasts = below(2) == 0;
  loop.type =
      std::array{"float64", "float32", "float16", "bfloat16", "autocast", "autocast16"}[below(6)];
  xray::Options& options = loop.options;
  if (loop.type == "float32") options.dtype = torch::kFloat32;
  if (loop.type == "float16") options.dtype = torch::kFloat16;
  if (loop.type == "bfloat16") options.dtype = torch::kBFloat16;
  if (loop.type == "autocast") options.autocast = torch::kBFloat16;
  if (loop.type == "autocast16") options.autocast = torch::kFloat16;
  if (below(3) == 0) {
    for (const int64_t length : loop.lengths) options.prompts.push_back(below(length));
  }
  options.adds_eos = below(4) == 0;
  options.label_smoothing = below(5) == 0 ? 0.1 : 0;
  options.seed = random();
  loop.takes_means = below(3) == 0;
  return loop;
}

Loop with_fault(Loop loop, std::mt19937_64& random) {
  loop.fault = kFaults[1 + random() % (kFaults.size() - 1)];
  // From well below the type's tolerance to well above it, evenly in the logarithm.
  const double least = loop.type == "float64" ? 1e-10 : loop.type == "float32" ? 1e-6 : 1e-3;
  loop.amount = least * std::pow(300, random() % 1000 / 1e3);
  if (random() % 2 == 0) loop.amount *= -1;
  return loop;
}

Loop with_small_factor(Loop loop, std::mt19937_64& random) {
  loop.fault = random() % 2 == 0 ? "scale-off" : "microbatch-off";
  loop.amount = random() % 3 == 0 ? 2e-3 : 2e-3 * std::pow(10, random() % 1000 / 1e3);
  if (random() % 2 == 0) loop.amount *= -1;
  return loop;
}

std::ostream& operator<<(std::ostream& out, const Loop& loop) {
  return out << loop.type << (loop.upcasts ? " upcast" : "") << (loop.takes_means ? " means" : "")
             << ", lengths " << torch::IntArrayRef(loop.lengths) << ", prompts "
             << torch::IntArrayRef(loop.options.prompts) << ", " << loop.ranks << " ranks, micro "
             << loop.micro << ", layout " << loop.layout << ", chunk " << loop.chunk << ", EOS "
             << loop.options.adds_eos << ", smoothing " << loop.options.label_smoothing
             << ", fault " << loop.fault << " " << loop.amount;
}

namespace {

Result run_once(const Loop& loop, bool in_float32) {
  namespace detail = xray::detail;
  detail::Trial trial("run", detail::layout_of("run", loop.lengths, loop.options), loop.options, {},
                      {.in_float32 = in_float32});
  const auto dealt = deal(loop, trial.batch().sequences);
  const std::array parameters{trial.probe().state().embedding, trial.probe().state().head};
  const bool reduced = loop.fault != "never-reduced";
  std::map<std::pair<int, int>, double> trained;
  std::array<std::vector<torch::Tensor>, 2> gradients;
  bool bumped = false;
  for (int rank = 0; rank < loop.ranks; ++rank) {
    for (const torch::Tensor& parameter : parameters) {
      parameter.mutable_grad() = torch::zeros_like(parameter);
    }
    for (size_t pass = loop.fault == "dropped" && rank == 0; pass < dealt[rank].size(); ++pass) {
      const Rows& rows = dealt[rank][pass];
      const double times = factor(loop, dealt, rank, pass);
      const std::vector<double> each = shares(loop, rows, bumped);
      const double count = loop.takes_means ? std::max(labels_in({rows}), 1.0) : 1;
      trial.run([&] {
        (summed_loss(loop, trial.probe(), rows, each) / count * (times * count)).backward();
      });
      for (size_t t = 0; t < each.size() && (reduced || rank == 0); ++t) {
        if (rows.labels[t] == kIgnore) continue;
        trained[{rows.ids[t], rows.labels[t]}] += times * each[t] / (reduced ? loop.ranks : 1);
      }
    }
    for (const int p : {0, 1}) gradients[p].push_back(parameters[p].grad());
  }

  const auto held_by = [&](int rank, int p) {
    if (!reduced) return gradients[p][rank];
    torch::Tensor mean = torch::zeros_like(parameters[p]);
    for (const torch::Tensor& gradient : gradients[p]) mean += gradient / loop.ranks;
    return mean;
  };
  const double error = error_of(loop, trial, trained);
  const bool reuses_ids = !trial.batch().unique_ids;
  if (loop.ranks == 1) return {detail::make_report(trial.read_now()), error, reuses_ids};
  const detail::SequenceFinder finder(trial.batch());
  std::vector<std::string> parts;
  for (int rank = 0; rank < loop.ranks; ++rank) {
    std::vector<std::vector<int64_t>> fed;
    for (const Rows& rows : dealt[rank]) fed.push_back(rows.ids);
    detail::Reading reading = trial.read(held_by(rank, 0), held_by(rank, 1));
    // The trial has seen the passes of all ranks, and each rank reports only its own.
    reading.pass_positions.clear();
    if (!reading.split.empty()) {
      reading.split[0].clear();
      for (const auto& ids : fed) reading.split[0].push_back(finder.find(ids));
    }
    parts.push_back(detail::rank_part(reading, trial.batch(), fed));
  }
  return {detail::merge_ranks("run", parts), error, reuses_ids};
}

}  // namespace

/// As a measurement does, this runs the loop again in float32 where rounding could hide a fault.
Result run(const Loop& loop) {
  using namespace xray::detail;
  Result result = run_once(loop, false);
  if (const auto half = readings_of(result.report); wants_float32_run(half)) {
    result.report = make_report(refined(half, readings_of(run_once(loop, true).report))[0]);
  }
  return result;
}

}  // namespace random_loop
