#include "tests/ddp/steps.hpp"
#include "tools/develop/bench/bench.hpp"
#include "xray/support/require.hpp"

namespace xray::bench {
namespace {

void start_to_verdict(int world, const std::string& target) {
  const double time = seconds([&] {
    const Report report = measure_ddp(steps::token_mean, default_lengths(), {.world = world});
    detail::require(check_token_mean(report).passed(), "the step under measurement must pass.");
  });
  print(detail::text(world, " ranks, start to verdict"), time, "s", target);
}

const Register ranks("ranks", [] {
  start_to_verdict(2, "under 1.5");
  start_to_verdict(8, "under 5");
});

}  // namespace
}  // namespace xray::bench
