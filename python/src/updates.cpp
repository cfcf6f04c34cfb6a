// Updates and epochs: their results and checks.
#include "python/src/binder.hpp"
#include "xray/support/require.hpp"
#include "xray/updates/merge_updates.hpp"
#include "xray/updates/update_recorder.hpp"
#include "xray/updates/update_text.hpp"

namespace xray::python {
namespace {

using namespace detail;

void bind_updates(nb::module_& module) {
  nb::class_<LoopOptions>(module, "LoopOptions")
      .def(nb::init<std::optional<double>, bool>(), nb::arg("lr").none(), nb::arg("clipping"))
      .def_ro("lr", &LoopOptions::lr)
      .def_ro("clipping", &LoopOptions::clipping);
  module.def("require_loop_options", &require_loop_options);
  module.def("default_epoch_lengths", [] { return default_epoch_lengths().values(); });
  module.def("shrink_for", &shrink_for);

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
  module.def("epoch_part", &epoch_part);
  module.def("merge_epochs", &merge_epochs);
  module.def("with_own_rows", &with_own_rows);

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

const Binder binder(75, bind_updates);

}  // namespace
}  // namespace xray::python
