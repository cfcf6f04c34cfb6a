// Each source of this folder adds its own part of the module token_xray._core.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "xray/panels/panel.hpp"

namespace nb = nanobind;

/// In Python an outcome is its name, and the stub lists the three.
template <>
struct nanobind::detail::type_caster<xray::Outcome> {
  NB_TYPE_CASTER(xray::Outcome, const_name("typing.Literal['pass', 'fail', 'no reading']"))

  static handle from_cpp(xray::Outcome outcome, rv_policy policy, cleanup_list* cleanup) noexcept {
    return make_caster<std::string_view>::from_cpp(xray::detail::outcome_name(outcome), policy,
                                                   cleanup);
  }
};

namespace xray::python {

/// Registers a function that adds bindings. At import they run in ascending order of `place`.
struct Binder {
  Binder(int place, void (*bind)(nb::module_&));
};

}  // namespace xray::python
