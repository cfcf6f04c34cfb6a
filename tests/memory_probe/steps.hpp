// The pieces of the steps that the sweeps are tested on.
#pragma once

#include <functional>

#include "token_xray/gtest.hpp"

inline torch::Tensor summed_loss(xray::Probe& model, const xray::Sequences& batch) {
  std::vector<torch::Tensor> rows;
  rows.reserve(batch.size());
  for (const auto& sequence : batch) rows.push_back(torch::tensor(sequence));
  const torch::Tensor labels = torch::nn::utils::rnn::pad_sequence(rows, true, -100);
  return model.loss(labels.clamp_min(0), labels, {}, 1);
}

inline std::vector<int64_t> lengths_of(const xray::Sequences& sequences) {
  std::vector<int64_t> lengths;
  lengths.reserve(sequences.size());
  for (const auto& sequence : sequences) lengths.push_back(std::ssize(sequence));
  return lengths;
}

inline double targets_in(const xray::Sequences& sequences) {
  double targets = 0;
  for (const int64_t length : lengths_of(sequences)) targets += length - 1;
  return targets;
}

inline std::vector<xray::Sequences> cut(const xray::Sequences& sequences, size_t size) {
  std::vector<xray::Sequences> batches;
  for (size_t i = 0; i < sequences.size(); ++i) {
    if (i % size == 0) batches.emplace_back();
    batches.back().push_back(sequences[i]);
  }
  return batches;
}

inline xray::SummedLoss loss_of(xray::Probe& model, const xray::Sequences& sequences) {
  return [&](const xray::MicroBatch& records) {
    xray::Sequences batch;
    for (const int i : records) batch.push_back(sequences[i]);
    return summed_loss(model, batch);
  };
}

/// Calls the attempt with half the size after each error, and gives up at one sequence.
inline void halving(size_t size, const std::function<void(size_t)>& attempt) {
  for (;; size /= 2) {
    try {
      return attempt(size);
    } catch (const c10::OutOfMemoryError&) {
      if (size == 1) throw;
    }
  }
}

inline std::string cause_of(const xray::OomReport& sweep) {
  return sweep.causes.empty() ? "" : sweep.causes.front().id;
}
