#include "xray/verdict/objectives.hpp"

#include <algorithm>

#include "xray/report/reading.hpp"

namespace xray::detail {

Objective token_mean_objective(const Report& report) {
  return {intended::token_mean(report.targets()), "every target token has weight 1/N"};
}

Objective sequence_mean_objective(const Report& report) {
  Objective objective(intended::sequence_mean(report.targets()),
                      "every sequence has weight 1/B, shared equally by its targets");
  if (std::ranges::count(report.targets(), 0) > 0) {
    objective.rivals.push_back(
        {{"empty-rows", "sequences without targets are left out of B.",
          "if that is meant, compare with sequence_mean(targets, count_empty = false)."},
         intended::sequence_mean(report.targets(), false)});
  }
  return objective;
}

Objective rescaling_objective(const Report& report) {
  return {report.reading().no_reading ? intended::token_mean(report.targets()) : report.weights(),
          "the gradient is the declared loss on the intended targets, under any weights"};
}

}  // namespace xray::detail
