#include "xray/panels/panel.hpp"

#include <nanobind/stl/filesystem.h>

#include "python/src/binder.hpp"
#include "xray/panels/exit_status.hpp"
#include "xray/support/files.hpp"
#include "xray/verdict/message.hpp"
#include "xray/verdict/objectives.hpp"

namespace xray::python {
namespace {

using namespace detail;

const Binder binder(30, [](nb::module_& module) {
  nb::class_<Panel>(module, "Panel")
      .def(nb::init<>())
      .def_rw("section", &Panel::section)
      .def_rw("id", &Panel::id)
      .def_rw("kind", &Panel::kind)
      .def_rw("title", &Panel::title)
      .def_rw("verdict", &Panel::verdict)
      .def_rw("causes", &Panel::causes, nb::rv_policy::copy)
      .def_rw("summary", &Panel::summary)
      .def_rw("surprise", &Panel::surprise)
      .def_rw("versions", &Panel::versions)
      .def_rw("members", &Panel::members)
      .def_rw("faults", &Panel::faults);
  nb::class_<Expectation>(module, "Expectation")
      .def(nb::init<std::string, std::optional<Weights>>(), nb::arg("cause") = "",
           nb::arg("weights") = nb::none());
  module.def("weight_panel",
             nb::overload_cast<const Report&, const Objective&, const std::optional<Expectation>&,
                               std::optional<double>>(&weight_panel),
             nb::arg("report"), nb::arg("intended"), nb::arg("expected") = nb::none(),
             nb::arg("tolerance") = nb::none());
  module.def("weight_panel",
             nb::overload_cast<const Report&, const Objective&, const Verdict&>(&weight_panel));
  module.def("rescaling_objective", &rescaling_objective);
  module.def("keeps_panels", &keeps_panels);
  module.def("token_mean_objective", &token_mean_objective);
  module.def("sequence_mean_objective", &sequence_mean_objective);
  module.def("export_json", &export_json);
  module.def("panels_from_json", &panels_from_json);
  module.def("panel_table", &panel_table);
  module.def("cause_lines", &cause_lines);
  module.def("exit_status", &exit_status);
  module.def("keep_panel", &keep_panel);
  module.def("write_file", &write_file);
  module.def("require_writable", &require_writable);
});

}  // namespace
}  // namespace xray::python
