// Samplers, the readings of several ranks, and the supervision of a run on ranks.
#include "python/src/binder.hpp"
#include "token_xray/samplers.hpp"
#include "xray/ranks/exchange.hpp"
#include "xray/ranks/merge_ranks.hpp"
#include "xray/ranks/supervisor.hpp"

namespace xray::python {
namespace {

using namespace detail;
using namespace nb::literals;
using Phase = RankState::Phase;

/// The names of RankFailure::Kind, in its order.
constexpr std::array kKinds{"threw", "died", "timed_out", "out_of_step"};

nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }
std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

void raise_rank_failure(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const RankFailure& failure) {
    // A rank may print any bytes.
    const auto decoded = [](const std::string& text) {
      return bytes_of(text).attr("decode")("utf-8", "replace");
    };
    const nb::object type = nb::module_::import_("token_xray").attr("RankFailure");
    const nb::object error =
        type(decoded(failure.what()), kKinds.at(static_cast<size_t>(failure.kind())),
             failure.rank(), decoded(failure.output()));
    PyErr_SetObject(type.ptr(), error.ptr());
  }
}

/// `store` is a torch.distributed.Store.
RankExchange exchange_through(const nb::object& store, const RunRules& rules, int rank) {
  const auto call = [store](const char* method, const auto&... arguments) {
    try {
      return store.attr(method)(arguments...);
    } catch (const nb::python_error& error) {
      if (!error.matches(nb::module_::import_("torch.distributed").attr("DistError"))) throw;
      throw StoreLost(nb::str(error.value()).c_str());
    }
  };
  const auto set = [call](const std::string& key, const std::string& value) {
    call("set", key, bytes_of(value));
  };
  const auto get = [call](const std::string& key) -> std::optional<std::string> {
    if (!nb::cast<bool>(call("check", Fields{key}))) return std::nullopt;
    return std::string(view_of(nb::bytes(call("get", key))));
  };
  // Python's sleep lets other threads run, and Ctrl-C through.
  const auto sleep = [](double seconds) { nb::module_::import_("time").attr("sleep")(seconds); };
  return {.store = {set, get},
          .prefix = next_key_prefix("python"),
          .rules = rules,
          .rank = rank,
          .sleep = sleep};
}

void bind_samplers(nb::module_& module) {
  nb::class_<intended::Sampling>(module, "Sampling")
      .def(nb::init<int, bool, std::vector<int>>(), "batch_size"_a, "drop_last"_a, "order"_a);
  module.def("distributed_sampler", &intended::distributed_sampler);
  module.def("accelerate_shards", &intended::accelerate_shards);
  module.def("copies", &intended::copies);
}

void bind_supervision(nb::module_& module) {
  module.attr("DEFAULT_TIMEOUT") = kDefaultTimeout;
  module.attr("GRACE_SECONDS") = kGraceSeconds;
  module.attr("POLL_SECONDS") = kPollSeconds;
  module.attr("OUTPUT_BYTES") = kOutputBytes;
  module.def("require_world", &require_world, "operation"_a, "world"_a);
  module.def("require_timeout", &require_timeout, "operation"_a, "seconds"_a);

  nb::register_exception_translator(raise_rank_failure);
  // The phases that a rank reports itself.
  nb::enum_<Phase>(module, "Phase")
      .value("running", Phase::running)
      .value("finished", Phase::finished)
      .value("threw", Phase::threw);
  nb::class_<RankState>(module, "RankState")
      .def(nb::init<Phase, int64_t, std::string>(), "phase"_a, "calls"_a = 0, "detail"_a = "")
      .def_prop_ro("lost_a_peer", &lost_a_peer)
      .def("packed", [](const RankState& state) { return bytes_of(pack_state(state)); });

  nb::class_<RunRules>(module, "RunRules").def("outer_timeout", &RunRules::outer_timeout);
  // torch.distributed counts sends and receives among a group's calls.
  module.def(
      "run_rules",
      [](const std::string& operation, int world, double timeout) {
        return RunRules{operation, world, timeout, kStartupSeconds, /*exact_calls=*/false};
      },
      "operation"_a, "world"_a, "timeout"_a);
  nb::class_<Supervisor>(module, "Supervisor")
      .def(nb::init<RunRules, double>(), "rules"_a, "now"_a)
      .def(
          "reported",
          [](Supervisor& self, int rank, const nb::bytes& packed) {
            self.reported(rank, view_of(packed));
          },
          "rank"_a, "packed"_a)
      .def(
          "printed",
          [](Supervisor& self, int rank, const nb::bytes& output) {
            self.printed(rank, view_of(output));
          },
          "rank"_a, "output"_a)
      .def("ended", &Supervisor::ended, "rank"_a, "code"_a, "hint"_a = "")
      .def("set_stopped", &Supervisor::set_stopped, "rank"_a, "stopped"_a)
      .def("results", &Supervisor::results, "now"_a);
  nb::class_<RankExchange>(module, "RankExchange")
      .def("arrive", &RankExchange::arrive)
      .def("finish", [](RankExchange& self, const RankState& own) { return self.finish(own); })
      .def("abandon", &RankExchange::abandon);
  module.def("exchange_through", &exchange_through, "store"_a, "rules"_a, "rank"_a);
}

const Binder binder(40, [](nb::module_& module) {
  bind_samplers(module);
  bind_supervision(module);
  nb::enum_<Stepped>(module, "Stepped")
      .value("no", Stepped::no)
      .value("alone", Stepped::alone)
      .value("with_collectives", Stepped::with_collectives);
  module.def("rank_part", &rank_part);
  module.def("merge_ranks", &merge_ranks);
});

}  // namespace
}  // namespace xray::python
