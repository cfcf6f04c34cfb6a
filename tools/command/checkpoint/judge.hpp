// The verdict on a trained probe checkpoint.
#pragma once

#include <optional>
#include <string>

#include "tools/command/checkpoint/update.hpp"
#include "xray/panels/panel.hpp"
#include "xray/tracing/token_loss.hpp"

namespace xray::checkpoint {

/// What the trainer is meant to do.
struct Intent {
  /// "token-mean", "sequence-mean", "token-sum" or "pure-rescaling".
  std::string objective = "token-mean";
  detail::TokenLoss loss;
  bool adds_bos = false;
  bool adds_eos = false;
  std::optional<double> tolerance;
};

struct Judgement {
  Report report;
  Verdict verdict;
  detail::Panel panel;
};

/// Throws std::invalid_argument for settings that describe no training run.
Judgement judge(const Plan& plan, const Trained& trained, const Training& training,
                const Intent& intent = {});

}  // namespace xray::checkpoint
