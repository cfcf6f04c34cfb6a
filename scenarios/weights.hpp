// Scenarios that judge a step against the token mean.
#pragma once

#include "scenarios/scenario.hpp"
#include "token_xray/measure.hpp"
#include "xray/verdict/objectives.hpp"

namespace xray::scenarios {

/// N = 48, in micro-batches of 2 with 12, 13, 9 and 14 targets.
inline const std::vector<int> kLengths{5, 9, 3, 12, 7, 4, 10, 6};
inline const std::vector<int> kTargets = intended::target_counts(kLengths);
inline const std::vector<int64_t> kPrompts{2, 4, 1, 5, 3, 2, 6, 2};
inline const std::vector<int> kCompletions =
    intended::target_counts(kLengths, {kPrompts.begin(), kPrompts.end()});

inline std::function<detail::Panel()> against_token_mean(const Step& step,
                                                         const detail::Expectation& expected,
                                                         const Options& options = {},
                                                         const Lengths& lengths = kLengths) {
  return [=] {
    const Report report = measure(step, lengths, options);
    return detail::weight_panel(report, detail::token_mean_objective(report), expected);
  };
}

}  // namespace xray::scenarios
