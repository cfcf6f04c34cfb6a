// Leaks: the core picks the gated passes and judges, and Python sends them through the model.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>

#include "python/src/binder.hpp"
#include "xray/leaks/leak_panel.hpp"
#include "xray/leaks/leak_recorder.hpp"
#include "xray/support/require.hpp"

namespace xray::python {
namespace {

using namespace detail;

/// A GatedPass whose arrivals are pairs.
using Pass =
    std::function<std::vector<std::pair<int, std::vector<double>>>(const std::vector<double>&)>;

void backward(LeakRecorder& recorder, std::optional<int> forward, const std::vector<double>& signal,
              const Pass& pass) {
  recorder.backward(forward.value_or(kNobody), signal, [&](const std::vector<double>& gate) {
    std::vector<Arrival> arrivals;
    for (auto& [reached, norms] : pass(gate)) arrivals.push_back({reached, std::move(norms)});
    return arrivals;
  });
}

void bind_recorder(nb::module_& module) {
  module.attr("HIDDEN_SCORE") = kHiddenScore;
  nb::class_<LeakRequest>(module, "LeakRequest")
      .def(nb::init<>())
      .def(nb::init<const LeakRequest&>())
      .def_rw("lengths", &LeakRequest::lengths)
      .def_rw("documents_attend", &LeakRequest::documents_attend)
      .def_rw("attending_groups", &LeakRequest::attending_groups)
      .def_rw("token_map", &LeakRequest::token_map)
      .def_rw("adds_bos", &LeakRequest::adds_bos)
      .def_rw("adds_eos", &LeakRequest::adds_eos)
      .def_rw("ends_with_eos", &LeakRequest::ends_with_eos)
      .def_rw("bos_id", &LeakRequest::bos_id)
      .def_rw("eos_id", &LeakRequest::eos_id)
      .def_rw("pad_id", &LeakRequest::pad_id)
      .def_rw("reserved", &LeakRequest::reserved)
      .def_rw("slots", &LeakRequest::slots);
  nb::class_<Marks>(module, "Marks")
      .def(nb::init<>())
      .def_rw("seen", &Marks::seen)
      .def_rw("real", &Marks::real)
      .def_rw("first_key", &Marks::first_key)
      .def_rw("positions", &Marks::positions)
      .def_rw("cumulative_lengths", &Marks::cumulative_lengths)
      .def_rw("cache", &Marks::cache)
      .def_rw("attention", &Marks::attention)
      .def_rw("stateful", &Marks::stateful);
  nb::class_<LeakRecorder>(module, "LeakRecorder")
      .def(nb::init<std::string_view, LeakRequest>())
      .def_prop_ro("sequences", [](const LeakRecorder& self) { return self.batch().sequences(); })
      .def_prop_ro("vocab", [](const LeakRecorder& self) { return self.batch().vocab(); })
      .def("embedded", &LeakRecorder::embedded)
      .def("mark", &LeakRecorder::mark)
      .def("backward", &backward, nb::arg("forward").none(), nb::arg("signal"), nb::arg("send"))
      .def("note", &LeakRecorder::note)
      .def("add_blind_spot", &LeakRecorder::add_blind_spot)
      .def("replace_kernel", &LeakRecorder::replace_kernel)
      .def("finish", &LeakRecorder::finish);
}

void bind_report(nb::module_& module) {
  nb::class_<LeakReport>(module, "LeakReport")
      .def_prop_ro("lengths", &LeakReport::lengths)
      .def_prop_ro("matrix", &LeakReport::matrix)
      .def_prop_ro("future", &LeakReport::future)
      .def_prop_ro("padding", &LeakReport::padding)
      .def_prop_ro("max_leak", &LeakReport::max_leak)
      .def_prop_ro("reach", &LeakReport::reach)
      .def_prop_ro("token_map", &LeakReport::token_map)
      .def_prop_ro("unrestarted_positions", &LeakReport::unrestarted_positions)
      .def_prop_ro("passes", &LeakReport::passes)
      .def_prop_ro("notes", [](const LeakReport& report) { return report.reading().notes; })
      .def("table", &LeakReport::table)
      .def("to_json", &LeakReport::to_json)
      .def_static("from_json", &LeakReport::from_json)
      .def("save", &LeakReport::save)
      .def_static("load", &LeakReport::load)
      .def("__str__", [](const LeakReport& report) { return text(report); });
  module.def("check_no_leak", &check_no_leak);
  nb::class_<LeakExpectation>(module, "LeakExpectation")
      .def(nb::init<std::string, std::optional<std::vector<std::pair<int, int>>>,
                    std::optional<int>>(),
           nb::arg("cause") = "", nb::arg("cells") = nb::none(), nb::arg("reach") = nb::none());
  module.def("leak_panel", &leak_panel, nb::arg("report"), nb::arg("expected") = nb::none());
}

const Binder binder(50, [](nb::module_& module) {
  bind_recorder(module);
  bind_report(module);
});

}  // namespace
}  // namespace xray::python
