// GoogleTest assertions and the matcher for leaks. They stream with <<. No reading fails an
// assertion, and the matcher's negation too.
#pragma once

#include <string>

#include "token_xray/leak_report.hpp"
#include "token_xray/weight_assertions.hpp"

namespace xray {
namespace detail {

/// Saves a failed check where TOKEN_XRAY_REPORT_DIR says. Returns a line that says so, or nothing.
std::string keep_leaks(const LeakReport& report, const std::string& title);

inline Judged judge_leaks(const LeakReport& report) {
  const Verdict verdict = check_no_leak(report);
  return {verdict.outcome,
          verdict.message + (verdict.passed() ? "" : keep_leaks(report, current_test_name())),
          verdict.hidden_by_lengths};
}

}  // namespace detail

inline auto HasNoLeak() {
  return detail::OutcomeMatcher<LeakReport>("sequences that keep to themselves",
                                            detail::judge_leaks);
}

}  // namespace xray

#define EXPECT_NO_LEAK(...) \
  TOKEN_XRAY_JUDGE_(EXPECT, #__VA_ARGS__, ::xray::detail::judge_leaks(__VA_ARGS__))
#define ASSERT_NO_LEAK(...) \
  TOKEN_XRAY_JUDGE_(ASSERT, #__VA_ARGS__, ::xray::detail::judge_leaks(__VA_ARGS__))
