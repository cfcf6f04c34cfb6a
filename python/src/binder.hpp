// Each source of this folder adds its own part of the module token_xray._core.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

namespace nb = nanobind;

namespace xray::python {

/// Binders run in the order of `place` when the module is imported.
struct Binder {
  Binder(int place, void (*bind)(nb::module_&));
};

}  // namespace xray::python
