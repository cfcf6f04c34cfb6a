#include "xray/samples/variant_search.hpp"

#include <stdexcept>

namespace xray::detail {

VariantSearch::VariantSearch(const Reading& reading, const Weights& intended)
    : exact_(reading, reading.tolerance),
      near_(reading, 0.02 + 2 * reading.tolerance),
      as_intended_(exact_.against(intended).fits),
      explained_(as_intended_) {}

void VariantSearch::offer(const Cause& cause, const std::function<Weights()>& weights) {
  Rival rival{cause};
  try {
    rival.weights = weights();
  } catch (const std::invalid_argument&) {
    return;
  }
  if (!near_.against(rival.weights, as_intended_ ? 1 : factor(rival.weights)).fits) return;
  explained_ |= exact_.against(rival.weights).fits;
  // If the intended weights fit too, the variant is a blind spot: "cannot tell whether ...".
  if (as_intended_) rival.cause.text.insert(0, "whether ");
  rivals_.push_back(std::move(rival));
}

}  // namespace xray::detail
