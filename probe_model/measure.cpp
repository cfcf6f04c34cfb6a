#include "token_xray/measure.hpp"

#include "probe_model/trial.hpp"

namespace xray {

Report measure(const Step& step, const Lengths& lengths, const Options& options) {
  detail::Trial trial("measure", detail::layout_of("measure", lengths, options), options);
  trial.run([&] { step(trial.probe(), trial.batch().sequences, trial.optimizer()); });
  return detail::make_report(trial.result(step.takes_optimizer()));
}

}  // namespace xray
