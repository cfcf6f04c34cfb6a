#include "tools/command/checkpoint/judge.hpp"

#include <cmath>

#include "tools/command/checkpoint/tensors.hpp"
#include "xray/readout/readout.hpp"
#include "xray/support/format.hpp"
#include "xray/support/require.hpp"
#include "xray/verdict/diagnosis.hpp"
#include "xray/verdict/objectives.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;

Objective objective_named(const std::string& name, const Report& report) {
  if (name == "token-mean") return token_mean_objective(report);
  if (name == "sequence-mean") return sequence_mean_objective(report);
  if (name == "pure-rescaling") return rescaling_objective(report);
  require(
      name == "token-sum",
      "read: --objective must be token-mean, sequence-mean, token-sum or pure-rescaling, but is ",
      name, ".");
  return {intended::token_sum(report.targets()), "every target token has weight 1"};
}

/// The gradient's norm with and without the final norm's gain: the checkpoint does not show
/// whether that was trained.
std::array<double, 2> gradient_norms(const Plan& plan, const Update& update) {
  const auto [embedding, gain, head] = squared_norms(plan, update.summed);
  return {std::sqrt(embedding + head + gain), std::sqrt(embedding + head * update.head_moved)};
}

/// Whether the gradient's norm is a round number, as clipping leaves it.
bool was_clipped(const Plan& plan, const Update& update, Reading reading, double scale) {
  for (const double norm : gradient_norms(plan, update)) {
    // The core expects a trainer to add 1e-6 to the norm that it divides by, but not all do.
    for (const double added : {0.0, 1e-6}) {
      reading.gradient_norm = norm - added * scale;
      if (clipping(reading, scale)) return true;
    }
  }
  return false;
}

/// In half precision a wrong scale often gives a round norm by chance, so that is no reading.
std::optional<Cause> perhaps_clipped(const Plan& plan, const Update& update, double scale) {
  for (const double norm : gradient_norms(plan, update)) {
    for (const double limit : {0.001, 0.005, 0.01, 0.05, 0.1, 0.2, 0.25, 0.3, 0.5, 1.0}) {
      if (std::abs(norm / limit - 1) > facts(update.coarsest).tolerance / 2) continue;
      return Cause{
          "clipped",
          text("the weights have the intended proportions at ", rounded(scale, 2),
               " of their size, and the gradient may be clipped to a norm of ", limit, "."),
          "turn clipping off, train in float32, or leave out --lr to judge the shape."};
    }
  }
  return std::nullopt;
}

Reading read_update(const Plan& plan, const Batch& batch, const Update& update,
                    const Intent& intent) {
  if (update.no_reading) return without_reading(blank_reading(batch), *update.no_reading);
  Reading reading = read_gradients(batch, plan.planted, intent.loss,
                                   {.embedding = update.summed,
                                    .stored = update.stored,
                                    .coarsest = update.coarsest,
                                    .tolerance = intent.tolerance.value_or(update.tolerance)});
  for (double& rounding : reading.rounding) rounding += update.underflow;
  // It is that of the read columns alone, which no trainer clips by.
  reading.gradient_norm = 0;
  reading.blind_spots.emplace_back("the head's gradient, and terms that bypass the logits");
  if (!update.head_moved || update.stored == Precision::float16) {
    reading.blind_spots.push_back(
        text("several updates that add up to the intended one, since ",
             update.head_moved ? "float16 loses their trace" : "the head was not seen to move"));
  }
  return reading;
}

/// Brings weights of unknown scale to the intended mean size, for the table and the diagnosis.
void take_scale(Update& update, const Reading& reading, const Weights& intended) {
  double size = mean_size(reading.weights);
  for (const auto& [kind, total] : reading.unintended_totals) {
    size += std::abs(total.weight) / reading.total_targets();
  }
  if (!(size > 0)) return;
  const double factor = mean_size(intended) / size;
  for (double& value : update.summed) value *= factor;
  update.underflow *= factor;
}

std::string how_read(const Update& update, const Training& training) {
  const bool adam = update.optimizer == Optimizer::adam;
  std::string note = text("read as one ", adam ? "Adam" : "SGD", " step");
  if (update.scale_unknown.empty()) {
    note += text(" at a rate of ", *training.rate, adam ? text(" with eps ", training.eps) : "");
  }
  return text(note, ", in ", facts(update.coarsest).name, ".");
}

/// The core's fixes name the library's options, which `read` takes as flags.
void name_flags(Verdict& verdict) {
  for (Cause& cause : verdict.causes) {
    const bool term =
        cause.id == "label-smoothing" || cause.id == "z-loss" || cause.id == "temperature";
    if (!term && cause.id != "undeclared-special") continue;
    const std::string fix = term ? text("if that is meant, give the value as --", cause.id,
                                        "; otherwise correct the loss.")
                                 : "if that is meant, add --adds-bos or --adds-eos.";
    if (const size_t at = verdict.message.find(cause.fix); at != std::string::npos) {
      verdict.message.replace(at, cause.fix.size(), fix);
    }
    cause.fix = fix;
  }
}

}  // namespace

Judgement judge(const Plan& plan, const Trained& trained, const Training& training,
                const Intent& intent) {
  for (const auto& [name, value] :
       {std::pair("--lr", training.rate.value_or(1)), std::pair("--eps", training.eps),
        std::pair("--tolerance", intent.tolerance.value_or(1))}) {
    require(value > 0 && std::isfinite(value), "read: ", name,
            " must be positive and finite, but is ", value, ".");
  }
  require_loss("read", intent.loss);
  const Batch batch = batch_of(plan, intent.adds_bos, intent.adds_eos);
  Update update = undo_update(plan, trained, training);
  Reading reading = read_update(plan, batch, update, intent);

  if (!reading.no_reading) {
    const Weights intended = objective_named(intent.objective, make_report(reading)).weights;
    const double scale = Comparison(reading, reading.tolerance).scale_of(intended);
    const bool half = is_half(reading.precision);
    const bool small = scale > 0 && scale < 1 - reading.tolerance;
    if (update.scale_unknown.empty() && small && !half &&
        was_clipped(plan, update, reading, scale)) {
      update.scale_unknown = "the gradient was clipped";
    }
    if (!update.scale_unknown.empty()) {
      take_scale(update, reading, intended);
      reading = read_update(plan, batch, update, intent);
      reading.shape_only = true;
      reading.notes.push_back(text("the scale is unknown, because ", update.scale_unknown,
                                   ". Only the shape of the weights is judged."));
    } else if (const Comparison comparison(reading, reading.tolerance);
               std::abs(scale - 1) > reading.tolerance &&
               comparison.against(intended, scale).fits) {
      if (small && half && reading.residual <= reading.tolerance) {
        if (auto why = perhaps_clipped(plan, update, scale))
          reading = without_reading(reading, *why);
      }
      reading.notes.push_back(
          text("a common factor also comes from ",
               update.optimizer == Optimizer::adam
                   ? "another --eps"
                   : "another --lr, from Nesterov momentum, which multiplies it by 1 + momentum,",
               " and from clipping. Leave out --lr to judge the shape alone."));
    }
    reading.notes.push_back(how_read(update, training));
  }

  const Report report = make_report(std::move(reading));
  const Objective objective = objective_named(intent.objective, report);
  Verdict verdict = intent.objective == "pure-rescaling" ? check_pure_rescaling(report)
                                                         : check_weights(report, objective);
  name_flags(verdict);
  return {report, verdict, weight_panel(report, objective, verdict)};
}

}  // namespace xray::checkpoint
