// Samplers, the readings of several ranks, and which rank is to blame for a failed run.
#include <nanobind/stl/tuple.h>

#include "python/src/binder.hpp"
#include "token_xray/samplers.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/ranks/rank_states.hpp"

namespace xray::python {
namespace {

using namespace detail;
using Phase = RankState::Phase;
using Kind = RankFailure::Kind;

void bind_samplers(nb::module_& module) {
  nb::class_<intended::Sampling>(module, "Sampling").def(nb::init<int, bool, std::vector<int>>());
  module.def("distributed_sampler", &intended::distributed_sampler);
  module.def("accelerate_shards", &intended::accelerate_shards);
  module.def("copies", &intended::copies);
}

void bind_states(nb::module_& module) {
  module.attr("DEFAULT_TIMEOUT") = kDefaultTimeout;
  module.attr("STARTUP_SECONDS") = kStartupSeconds;
  module.attr("GRACE_SECONDS") = kGraceSeconds;
  module.attr("OUTPUT_BYTES") = kOutputBytes;
  module.def("require_world", &require_world);
  module.def("require_timeout", &require_timeout);
  module.def("how_it_ended", &how_it_ended);

  nb::enum_<Phase>(module, "Phase")
      .value("starting", Phase::starting)
      .value("running", Phase::running)
      .value("finished", Phase::finished)
      .value("threw", Phase::threw)
      .value("died", Phase::died)
      .value("stopped", Phase::stopped)
      .value("silent", Phase::silent);
  nb::enum_<Kind>(module, "FailureKind")
      .value("threw", Kind::threw)
      .value("died", Kind::died)
      .value("timed_out", Kind::timed_out)
      .value("out_of_step", Kind::out_of_step);
  nb::class_<RankState>(module, "RankState")
      .def(nb::init<Phase, int64_t, std::string, std::string>());
  module.def("lost_a_peer", &lost_a_peer);
  module.def(
      "blame",
      [](const std::vector<RankState>& states, const std::string& operation,
         std::optional<double> waited) -> std::optional<std::tuple<std::string, Kind, int>> {
        // torch.distributed counts sends and receives among a group's calls.
        const auto failure = blame(states, {operation, waited, /*exact_calls=*/false});
        if (!failure) return std::nullopt;
        return {{failure->what(), failure->kind(), failure->rank()}};
      },
      nb::arg("states"), nb::arg("operation"), nb::arg("waited").none());
}

const Binder binder(40, [](nb::module_& module) {
  bind_samplers(module);
  bind_states(module);
  nb::enum_<Stepped>(module, "Stepped")
      .value("no", Stepped::no)
      .value("alone", Stepped::alone)
      .value("with_collectives", Stepped::with_collectives);
  module.def("rank_part", &rank_part);
  module.def("merge_ranks", &merge_ranks);
});

}  // namespace
}  // namespace xray::python
