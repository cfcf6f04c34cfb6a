// The recorder that Python reports a trial's events to.
#include <nanobind/ndarray.h>

#include "python/src/binder.hpp"
#include "xray/trial/trial_recorder.hpp"

namespace xray::python {
namespace {

using namespace detail;

/// Contiguous float64 values, or None.
using Array = std::optional<nb::ndarray<const double, nb::c_contig, nb::device::cpu>>;

std::span<const double> span_of(const Array& array) {
  return array ? std::span(array->data(), array->size()) : std::span<const double>();
}

/// An event whose first argument is the embedding's and the head's matrix, as two arrays.
template <class... Rest>
auto with_arrays(void (TrialRecorder::*event)(const Matrices&, Rest...)) {
  return [event](TrialRecorder& self, const Array& embedding, const Array& head, Rest... rest) {
    (self.*event)({span_of(embedding), span_of(head)}, rest...);
  };
}

const Binder binder(80, [](nb::module_& module) {
  using Probe = ProbeCondition;
  nb::class_<Probe>(module, "ProbeCondition")
      .def(nb::init<>())
      .def_rw("stored", &Probe::stored)
      .def_rw("coarsest", &Probe::coarsest)
      .def_rw("embedding_trainable", &Probe::embedding_trainable)
      .def_rw("head_trainable", &Probe::head_trainable)
      .def_rw("as_planted", &Probe::as_planted)
      .def_rw("head_as_planted", &Probe::head_as_planted)
      .def_rw("tied", &Probe::tied)
      .def_rw("replaced", &Probe::replaced)
      .def_rw("noisy", &Probe::noisy)
      .def_rw("undeclared_float16", &Probe::undeclared_float16)
      .def_rw("notes", &Probe::notes)
      .def_rw("blind_spots", &Probe::blind_spots)
      .def_rw("versions", &Probe::versions);
  nb::class_<ParameterStep>(module, "ParameterStep")
      .def(
          "__init__",
          [](ParameterStep* self, const Array& gradient, std::optional<double> rate, bool adaptive,
             bool momentum) {
            new (self) ParameterStep{span_of(gradient), rate, adaptive, momentum};
          },
          nb::arg("gradient").none().noconvert(), nb::arg("rate").none(), nb::arg("adaptive"),
          nb::arg("momentum"), nb::keep_alive<1, 2>());
  nb::class_<TrialResult>(module, "TrialResult")
      .def_rw("reading", &TrialResult::reading)
      .def_ro("passes", &TrialResult::passes);

  const auto embedding = nb::arg("embedding").none();
  const auto head = nb::arg("head").none();
  const auto condition = nb::arg("condition");
  using Recorder = TrialRecorder;
  module.attr("SAMPLE_COLUMNS") = Recorder::kSampleColumns;
  nb::class_<Recorder>(module, "TrialRecorder")
      .def(nb::init<const Batch&, const ProbeWeights&, TokenLoss, std::optional<double>,
                    const std::optional<LoopOptions>&>(),
           nb::arg("batch"), nb::arg("planted"), nb::arg("loss"), nb::arg("tolerance").none(),
           nb::arg("updating").none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_prop_ro("embedding_sample_start", &Recorder::embedding_sample_start)
      .def_prop_ro("head_sample_start", &Recorder::head_sample_start)
      .def("forward", [](Recorder& self, const std::vector<int64_t>& ids) { self.forward(ids); })
      .def("begin_backward", with_arrays(&Recorder::begin_backward), embedding, head)
      .def("end_backward", with_arrays(&Recorder::end_backward), embedding, head)
      .def("gradient_seen", with_arrays(&Recorder::gradient_seen), embedding, head)
      .def("clip", &Recorder::clip)
      .def("step", &Recorder::step, embedding, head, condition)
      .def("end", with_arrays(&Recorder::end), embedding, head, condition,
           nb::arg("was_given_optimizer") = false)
      .def_prop_ro("has_stepped", &Recorder::has_stepped)
      .def("check_probe", &Recorder::check_probe)
      .def("pass_gradient", with_arrays(&Recorder::pass_gradient), embedding, head)
      .def("changed_in_backward", &Recorder::changed_in_backward)
      .def("weights_moved", with_arrays(&Recorder::weights_moved), embedding, head, condition)
      .def("planted_embedding",
           [](const Recorder& self) {
             const std::vector<double>& values = self.planted_embedding();
             return nb::bytearray(values.data(), values.size() * sizeof(double));
           })
      .def("result", &Recorder::result)
      .def("updates", &Recorder::updates, nb::rv_policy::copy)
      .def("update", &Recorder::update)
      .def("epoch", &Recorder::epoch);
});

}  // namespace
}  // namespace xray::python
