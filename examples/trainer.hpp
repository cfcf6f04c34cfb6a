// An ordinary LibTorch trainer. It knows nothing of Token X-ray: it takes any module whose forward
// maps [rows, length] ids to [rows, length, vocabulary] logits.
#pragma once

#include <torch/torch.h>

#include <utility>
#include <vector>

using Document = std::vector<int64_t>;

inline constexpr int64_t kPad = 0;
inline constexpr int64_t kIgnore = -100;

class Corpus : public torch::data::Dataset<Corpus, torch::Tensor> {
 public:
  explicit Corpus(std::vector<Document> documents) : documents_(std::move(documents)) {}

  torch::Tensor get(size_t index) override { return torch::tensor(documents_[index]); }
  std::optional<size_t> size() const override { return documents_.size(); }

 private:
  std::vector<Document> documents_;
};

struct MicroBatch {
  torch::Tensor inputs;
  torch::Tensor targets;
};

inline MicroBatch collate(const std::vector<torch::Tensor>& documents) {
  return {torch::pad_sequence(documents, true, kPad).slice(1, 0, -1),
          torch::pad_sequence(documents, true, kIgnore).slice(1, 1)};
}

struct Settings {
  size_t micro_batch = 2;
  size_t accumulation = 4;
  double max_norm = 1;
};

template <class Model>
void update(Model& model, torch::optim::Optimizer& optimizer, const std::vector<MicroBatch>& window,
            const Settings& settings) {
  int64_t count = 0;
  for (const MicroBatch& batch : window) count += batch.targets.ne(kIgnore).sum().item<int64_t>();
  for (const MicroBatch& batch : window) {
    const torch::Tensor logits = model.forward(batch.inputs);
    const torch::Tensor sum = torch::cross_entropy_loss(
        logits.flatten(0, 1), batch.targets.flatten(), {}, at::Reduction::Sum, kIgnore);
    (sum / count).backward();
  }
  torch::nn::utils::clip_grad_norm_(model.parameters(), settings.max_norm);
  optimizer.step();
  optimizer.zero_grad();
}

template <class Model>
void train_epoch(Model& model, torch::optim::Optimizer& optimizer,
                 const std::vector<Document>& documents, const Settings& settings = {}) {
  const auto loader = torch::data::make_data_loader<torch::data::samplers::RandomSampler>(
      Corpus(documents), settings.micro_batch);
  std::vector<MicroBatch> window;
  for (const std::vector<torch::Tensor>& batch : *loader) {
    window.push_back(collate(batch));
    if (window.size() < settings.accumulation) continue;
    update(model, optimizer, std::exchange(window, {}), settings);
  }
  if (!window.empty()) update(model, optimizer, window, settings);
}
