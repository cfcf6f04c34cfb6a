// Lets a rank run only the current test, and report the assertions that fail in its step.
#pragma once

#include <gtest/gtest.h>

#include "token_xray/ranks.hpp"

namespace xray::detail {

inline std::optional<TestPlace> google_test_place() {
  const testing::UnitTest& all = *testing::UnitTest::GetInstance();
  // GoogleTest keeps the arguments once it has been initialised.
  if (testing::internal::GetArgvs().empty()) return std::nullopt;
  const testing::TestSuite* suite = all.current_test_suite();
  const testing::TestInfo* test = all.current_test_info();
  if (suite == nullptr) return TestPlace{};

  TestPlace place{suite->name(), "", suite->start_timestamp()};
  for (int i = 0; i < suite->total_test_count(); ++i) {
    const testing::TestInfo* member = suite->GetTestInfo(i);
    if (test == nullptr ? member->should_run() : member == test) {
      place.filter += std::string(suite->name()) + "." + member->name() + ":";
    }
  }
  const testing::TestResult& result = test ? *test->result() : suite->ad_hoc_test_result();
  for (int i = 0; i < result.total_part_count(); ++i) {
    place.failures += result.GetTestPartResult(i).failed();
  }
  if (test != nullptr) {
    place.name += std::string(".") + test->name();
    place.started = result.start_timestamp();
  }
  return place;
}

inline const bool kGoogleTestKnown = (test_place = google_test_place) != nullptr;

}  // namespace xray::detail
