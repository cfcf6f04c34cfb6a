// The out-of-memory sweep: the core picks the faults and judges, and Python runs the step.
#include <nanobind/stl/function.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/variant.h>

#include "python/src/binder.hpp"
#include "xray/oom/oom_sweep.hpp"
#include "xray/support/require.hpp"

namespace xray::python {
namespace {

using namespace detail;

/// Returns the weights, or the text of the exception that followed a fault.
using Run = std::function<std::variant<Report, std::string>(std::shared_ptr<Injector>)>;

OomReport sweep(std::string_view operation, const Run& run, std::optional<Objective> intended,
                int64_t stride, bool byte_caps, int64_t max_retries) {
  const OomOptions options{std::move(intended), stride, byte_caps, max_retries};
  return sweep_faults(operation, options, 1, [&](const FaultPlan& plan) -> FaultRun {
    const auto injector = std::make_shared<Injector>(plan);
    const auto end = run(injector);
    if (const auto* report = std::get_if<Report>(&end)) return {injector->log(), *report, ""};
    return {injector->log(), std::nullopt, std::get<std::string>(end)};
  });
}

const Binder binder(70, [](nb::module_& module) {
  module.def("injected_error_text", &injected_error_text);
  module.def("runaway_error_text", &runaway_error_text);
  nb::class_<Injector>(module, "Injector")
      .def("pause", &Injector::pause)
      .def("begin_pass", &Injector::begin_pass)
      .def("refuses", &Injector::refuses)
      .def_prop_ro("recovering", &Injector::recovering)
      .def_prop_ro("faults", [](const Injector& injector) { return injector.log().faults; });

  nb::class_<OomFault>(module, "OomFault")
      .def_prop_ro("kind",
                   [](const OomFault& fault) {
                     if (fault.kind == OomFault::Kind::none) return "none";
                     return fault.kind == OomFault::Kind::allocation ? "allocation" : "byte_cap";
                   })
      .def_ro("value", &OomFault::value)
      .def_ro("description", &OomFault::description)
      .def("__repr__", [](const OomFault& fault) { return text("<", fault.description, ">"); });
  nb::class_<OomReport>(module, "OomReport")
      .def_prop_ro("passed", &OomReport::passed)
      .def_ro("outcome", &OomReport::outcome)
      .def_ro("causes", &OomReport::causes, nb::rv_policy::copy)
      .def_ro("first_break", &OomReport::first_break, nb::rv_policy::copy)
      .def_ro("report", &OomReport::report, nb::rv_policy::copy)
      .def_ro("recovered", &OomReport::recovered)
      .def_ro("gave_up", &OomReport::gave_up)
      .def_ro("blind_spots", &OomReport::blind_spots)
      .def_ro("message", &OomReport::message)
      .def("__str__", [](const OomReport& sweep) { return text(sweep); });

  module.attr("MAX_RETRIES") = OomOptions().max_retries;
  module.def("sweep_faults", &sweep, nb::arg("operation"), nb::arg("run"),
             nb::arg("intended").none(), nb::arg("stride"), nb::arg("byte_caps"),
             nb::arg("max_retries"));
  module.def("oom_panel", &oom_panel, nb::arg("sweep"), nb::arg("expected") = nb::none());
});

}  // namespace
}  // namespace xray::python
