// What measuring a batch of samples in one process and on ranks have in common.
#pragma once

#include <string_view>

#include "probe_model/trial.hpp"
#include "token_xray/measure_samples.hpp"
#include "xray/samples/sample_measurement.hpp"

namespace xray::detail {

class SampleTrial {
 public:
  SampleTrial(std::string_view operation, const SampleBatch& batch, const Options& options);

  const Layout& layout() const { return layout_; }
  const SampleMeasurement& measurement() const { return measurement_; }

  /// `trial` was built from layout().
  Reading run(Trial& trial, const SampleStepWithOptimizer& step, bool takes_optimizer) const;

 private:
  Layout layout_;
  SampleMeasurement measurement_;
};

}  // namespace xray::detail
