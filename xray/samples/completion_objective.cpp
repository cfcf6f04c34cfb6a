// Rows with a prompt of their own: a token mean over the completions, and KTO.
#include "xray/samples/sample_objective.hpp"
#include "xray/support/require.hpp"

namespace xray {
namespace {

using namespace detail;

std::vector<std::vector<int>> groups_of_one(const std::vector<int>& lengths) {
  std::vector<std::vector<int>> groups;
  groups.reserve(lengths.size());
  for (const int length : lengths) groups.push_back({length});
  return groups;
}

class CompletionObjective : public SampleObjective {
 public:
  explicit CompletionObjective(const Completions& rows)
      : SampleObjective("completions", groups_of_one(rows.lengths), rows.prompts),
        lengths_(rows.lengths) {
    require(rows.desirable.empty(),
            "completions: a token mean has no desirable rows. For KTO, use unpaired_preferences.");
  }

  std::string description() const override { return "a token mean over the completions"; }
  bool depends_on_log_probs() const override { return false; }

  Weights weights(const LogProbs&, const std::optional<Split>&) const override {
    return intended::token_mean(lengths_);
  }

 private:
  std::vector<int> lengths_;
};

class KtoObjective : public SampleObjective {
 public:
  KtoObjective(const intended::Kto& objective, const Completions& rows)
      : SampleObjective("unpaired_preferences", groups_of_one(rows.lengths), rows.prompts),
        objective_(objective),
        desirable_(rows.desirable) {
    for (size_t i = 0; rows.desirable.empty() && i < rows_.size(); ++i)
      desirable_.push_back(i % 3 != 1);
    const Weights blank(rows_.size());
    intended::kto(objective, blank, blank, desirable_);
    for (size_t i = 0; i < rows_.size(); ++i) rows_[i].reward = desirable_[i] ? 1 : 0;
  }

  std::string description() const override { return "KTO"; }

  LogRatioGoal reference_goal() const override {
    std::vector<double> totals(rows_.size());
    for (size_t i = 0; i < totals.size(); ++i) totals[i] = planted_margin(i) / objective_.beta;
    return goal_with_totals(totals, 1.0 / longest());
  }

  std::optional<Split> microbatches(const Split& observed) const override {
    return partition_of(observed, rows_.size());
  }

  Weights weights(const LogProbs& log_probs, const std::optional<Split>&) const override {
    return of(objective_, log_probs);
  }

  void offer_variants(const LogProbs& log_probs, const std::optional<Split>& split,
                      VariantSearch& search) const override {
    if (search.as_intended()) return;
    if (split) {
      search.offer(uneven_microbatches(), [&] { return of(objective_, log_probs, *split); });
    }
    intended::Kto other = objective_;
    other.baseline = 0;
    search.offer({"kto-baseline", "this is apo_zero_unpaired, not KTO: the KL baseline is 0.",
                  "subtract the baseline from each log-ratio."},
                 [&] { return of(other, log_probs); });
    other = {.beta = objective_.beta, .baseline = objective_.baseline};
    search.offer({"loss-weights", "desirable and undesirable rows both have the weight 1.",
                  "multiply each row's loss by the weight of its side."},
                 [&] { return of(other, log_probs); });
  }

 private:
  Weights of(const intended::Kto& objective, const LogProbs& log_probs,
             const Split& split = {}) const {
    return intended::kto(objective, log_probs.policy, log_probs.reference, desirable_, split);
  }

  intended::Kto objective_;
  std::vector<bool> desirable_;
};

}  // namespace

SampleBatch completions(const Completions& rows) {
  return SampleBatch(std::make_shared<CompletionObjective>(rows));
}

SampleBatch unpaired_preferences(const intended::Kto& objective, const Completions& rows) {
  return SampleBatch(std::make_shared<KtoObjective>(objective, rows));
}

}  // namespace xray
