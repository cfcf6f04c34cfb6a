#include <map>

#include "python/src/binder.hpp"
#include "xray/support/version.hpp"

namespace xray::python {
namespace {

auto& binders() {
  static std::multimap<int, void (*)(nb::module_&)> registered;
  return registered;
}

}  // namespace

Binder::Binder(int place, void (*bind)(nb::module_&)) { binders().emplace(place, bind); }

}  // namespace xray::python

NB_MODULE(_core, module) {
  // Hooks and tracebacks may hold a report until the interpreter ends.
  nb::set_leak_warnings(false);
  module.def("version", &xray::detail::version);
  for (const auto& [place, bind] : xray::python::binders()) bind(module);
}
