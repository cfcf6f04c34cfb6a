// Turns attention masks, position ids and cumulative lengths into one attention mask.
#pragma once

#include "token_xray/probe.hpp"

namespace xray::detail {

/// Refuses ids outside the vocabulary and inputs of the wrong shape.
void require_inputs(const torch::Tensor& input_ids, const Inputs& inputs, int64_t vocab);

/// [rows or 1, length]
torch::Tensor positions_of(const torch::Tensor& input_ids, const Inputs& inputs);

/// [rows or 1, 1, length, length], boolean or to be added. Undefined for plain causal attention.
torch::Tensor attention_rule(const torch::Tensor& input_ids, const Inputs& inputs);

}  // namespace xray::detail
