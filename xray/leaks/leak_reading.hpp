// What a LeakReport holds. B is the number of sequences, and T of their tokens.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "token_xray/leak_report.hpp"

namespace xray::detail {

using Matrix = std::vector<std::vector<double>>;

struct LeakReading {
  std::vector<int> lengths;
  /// If not, `causes` says why, and the sizes are NaN.
  bool read = false;
  Matrix matrix;  ///< [B, B]
  /// Per row of the matrix, in order: the columns that hold only what the user declared.
  std::vector<std::vector<int>> declared;
  std::vector<double> future;   ///< [B]
  std::vector<double> padding;  ///< [B]
  int reach = 0;
  Matrix token_map;  ///< [T, T], or empty
  std::vector<int> unrestarted;
  int passes = 0;
  std::vector<Cause> causes;
  std::vector<std::string> blind_spots;
  std::vector<std::string> notes;
  std::map<std::string, std::string> versions;
};

LeakReading no_leak_reading(std::vector<int> lengths, std::vector<Cause> causes);

bool is_declared(const LeakReading& reading, int reader, int source);

/// A row of the matrix without its diagonal and what was declared.
struct RowOfLeaks {
  int sources = 0;
  double largest = 0;
  int largest_source = -1;
};
RowOfLeaks row_of_leaks(const LeakReading& reading, int reader);

/// The measurement in a few words.
std::string leak_summary(const LeakReport& report);

/// "sequence 3", or "sequences 1, 4 and 7", cut short if there are many.
std::string sequences_named(const std::vector<int>& sequences);

}  // namespace xray::detail
