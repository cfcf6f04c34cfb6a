// Updates and epochs: the core reads and judges, and Python watches the loop.
#include <nanobind/ndarray.h>

#include "python/src/binder.hpp"
#include "xray/support/require.hpp"
#include "xray/updates/merge_updates.hpp"
#include "xray/updates/update_causes.hpp"
#include "xray/updates/update_recorder.hpp"
#include "xray/updates/update_text.hpp"

namespace xray::python {
namespace {

using namespace detail;

using Array = std::optional<nb::ndarray<const double, nb::c_contig, nb::device::cpu>>;

Matrices matrices(const Array& embedding, const Array& head) {
  const auto span_of = [](const Array& array) {
    return array ? std::span(array->data(), array->size()) : std::span<const double>();
  };
  return {span_of(embedding), span_of(head)};
}

void bind_recorder(nb::module_& module) {
  nb::class_<LoopOptions>(module, "LoopOptions")
      .def(nb::init<std::optional<double>, bool>(), nb::arg("lr").none(), nb::arg("clipping"))
      .def_ro("lr", &LoopOptions::lr)
      .def_ro("clipping", &LoopOptions::clipping);
  module.def("require_loop_options", &require_loop_options);
  module.def("shrink_for", &shrink_for);
  nb::class_<Conditions>(module, "Conditions").def(nb::init<Reading, Precision, bool, bool>());

  const auto embedding = nb::arg("embedding").none();
  const auto head = nb::arg("head").none();
  nb::class_<UpdateRecorder>(module, "UpdateRecorder")
      .def(
          "__init__",
          [](UpdateRecorder* self, const Batch& batch, const ProbeWeights& planted,
             const TokenLoss& loss, const LoopOptions& options, std::optional<double> tolerance,
             bool one_update) {
            new (self) UpdateRecorder(batch, planted, loss, {options, tolerance, one_update});
          },
          nb::arg("batch"), nb::arg("planted"), nb::arg("loss"), nb::arg("options"),
          nb::arg("tolerance").none(), nb::arg("one_update"), nb::keep_alive<1, 2>(),
          nb::keep_alive<1, 3>())
      .def("saw_forward",
           [](UpdateRecorder& self, const std::vector<int64_t>& ids) { self.saw_forward(ids); })
      .def(
          "saw_backward",
          [](UpdateRecorder& self, const Array& e, const Array& h) {
            self.saw_backward(matrices(e, h));
          },
          embedding, head)
      .def("saw_change_in_backward", &UpdateRecorder::saw_change_in_backward)
      .def(
          "saw_step",
          [](UpdateRecorder& self, const Array& e, const Array& h, const Conditions& conditions) {
            self.saw_step(matrices(e, h), conditions);
          },
          embedding, head, nb::arg("conditions"))
      .def(
          "saw_rates",
          [](UpdateRecorder& self, double e, std::optional<double> h) { self.saw_rates({e, h}); },
          nb::arg("embedding"), head)
      .def("spoil", &UpdateRecorder::spoil)
      .def("add_finding", &UpdateRecorder::add_finding)
      .def("saw_change",
           [](UpdateRecorder& self, const Array& e, const Array& h, const Conditions& conditions) {
             self.saw_change(matrices(e, h), conditions);
           })
      .def("embedding",
           [](const UpdateRecorder& self) {
             const std::vector<double>& values = self.weights().embedding();
             return nb::bytearray(values.data(), values.size() * sizeof(double));
           })
      .def("update", &UpdateRecorder::update)
      .def("epoch", &UpdateRecorder::epoch);

  module.def("not_sgd", &update_cause::not_sgd);
  module.def("momentum", &update_cause::momentum);
}

void bind_checks(nb::module_& module) {
  nb::class_<Update>(module, "Update")
      .def_prop_ro("sequences", &Update::sequences)
      .def_prop_ro("gradient", &Update::gradient)
      .def_prop_ro("optimizer_seen", &Update::optimizer_seen)
      .def_prop_ro("applied", &Update::applied)
      .def("table", &Update::table)
      .def("__str__", [](const Update& update) { return text(update); });
  nb::class_<Epoch>(module, "Epoch")
      .def_prop_ro("updates", &Epoch::updates, nb::rv_policy::copy)
      .def_prop_ro("times_trained", &Epoch::times_trained)
      .def("table", &Epoch::table)
      .def("__str__", [](const Epoch& epoch) { return text(epoch); });
  module.def("update_part", &update_part);
  module.def("merge_updates", &merge_updates);

  nb::enum_<Stage>(module, "Stage")
      .value("none", Stage::none)
      .value("gradient", Stage::gradient)
      .value("update", Stage::update);
  nb::class_<UpdateVerdict, Verdict>(module, "UpdateVerdict")
      .def_prop_ro("enters", [](const UpdateVerdict& verdict) -> std::optional<std::string> {
        if (verdict.enters == Stage::none) return std::nullopt;
        return text(verdict.enters);
      });
  nb::class_<Checked>(module, "Checked").def_ro("verdict", &Checked::verdict, nb::rv_policy::copy);
  const auto tolerance = nb::arg("tolerance").none();
  module.def("checked_update", &checked_update, nb::arg("update"), nb::arg("intended").none(),
             tolerance);
  module.def("checked_coverage", &checked_coverage);
  module.def("checked_epoch", &checked_epoch, nb::arg("epoch"), nb::arg("epochs"), tolerance);
  module.def("update_panel", &update_panel, nb::arg("checked"), nb::arg("expected") = nb::none(),
             nb::arg("enters") = Stage::none);
}

const Binder binder(75, [](nb::module_& module) {
  bind_recorder(module);
  bind_checks(module);
});

}  // namespace
}  // namespace xray::python
