// The part of a reading that belongs to one update of several.
#pragma once

#include <vector>

#include "xray/report/reading.hpp"

namespace xray::detail {

/// The sequences that have weight, in order. None if there is no reading.
std::vector<int> weighted_sequences(const Reading& reading);

/// The sequences in the reading's forward passes, in order.
std::vector<int> fed_sequences(const Reading& reading);

/// The reading as if the batch held only `members`, which are in order. Row r is members[r].
Reading only_sequences(const Reading& reading, const std::vector<int>& members);

/// The union and the difference of two sorted lists.
std::vector<int> either(const std::vector<int>& a, const std::vector<int>& b);
std::vector<int> without(const std::vector<int>& a, const std::vector<int>& b);

}  // namespace xray::detail
