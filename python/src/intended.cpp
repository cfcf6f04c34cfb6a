#include "token_xray/intended.hpp"

#include "python/src/binder.hpp"

namespace xray::python {
namespace {

const Binder binder(0, [](nb::module_& module) {
  using namespace intended;
  module.def("target_counts", &target_counts);
  module.def("microbatches", &microbatches);
  module.def("token_mean", &token_mean);
  module.def("sequence_mean", &sequence_mean, nb::arg("targets"), nb::arg("count_empty") = true);
  module.def("mean_of_microbatch_means", &mean_of_microbatch_means);
  module.def("first_microbatch_only", &first_microbatch_only);
  module.def("labels_equal_to_pad_masked", &labels_equal_to_pad_masked);
  module.def("per_rank_mean", &per_rank_mean);
  module.def("with_multiplicity", &with_multiplicity);
  module.def("fixed_denominator", &fixed_denominator);
});

}  // namespace
}  // namespace xray::python
