// The worked examples of objective_vectors.json, whose values come from float64 autograd.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "token_xray/intended.hpp"

namespace vectors {

inline std::vector<nlohmann::json> of_family(const std::string& family) {
  const auto file = nlohmann::json::parse(std::ifstream(TEST_DATA "/objective_vectors.json"));
  std::vector<nlohmann::json> found;
  for (const auto& vector : file.at("vectors")) {
    if (vector.at("family") == family) found.push_back(vector);
  }
  return found;
}

inline void expect_close(const xray::Weights& actual, const xray::Weights& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    ASSERT_EQ(actual[i].size(), expected[i].size()) << "row " << i;
    for (size_t t = 0; t < actual[i].size(); ++t) {
      EXPECT_NEAR(actual[i][t], expected[i][t], 1e-12 * std::max(1.0, std::abs(expected[i][t])))
          << "row " << i << ", target " << t;
    }
  }
}

}  // namespace vectors
