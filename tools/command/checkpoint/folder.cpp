#include "tools/command/checkpoint/folder.hpp"

#include <bit>
#include <random>

#include "tools/command/checkpoint/tensors.hpp"
#include "xray/report/json.hpp"
#include "xray/support/files.hpp"

namespace xray::checkpoint {
namespace {

namespace fs = std::filesystem;
using namespace detail;
using Json = nlohmann::json;

/// By id, so padding, BOS and EOS come first.
constexpr std::array<std::string_view, 4> kSpecialTokens{"<pad>", "<s>", "</s>", "<unk>"};

/// Without this header, `load_dataset` on the folder takes every JSON file for data.
constexpr std::string_view kReadme = R"(---
configs:
- config_name: default
  data_files: data.jsonl
---
A probe model and its data, made by `token-xray plan`. Train it for one update over all rows, without
warm-up, and give this folder and the saved one to `token-xray read`.
)";

std::string token(int64_t id) {
  return id < std::ssize(kSpecialTokens) ? std::string(kSpecialTokens[id])
                                         : "t" + std::to_string(id);
}

/// Enough to pack all rows into one, with two more special tokens each.
size_t positions(const Plan& plan) {
  size_t tokens = 0;
  for (const auto& sequence : plan.sequences) tokens += sequence.size() + 2;
  return std::bit_ceil(std::max<size_t>(tokens, 4096));
}

/// It names no pad id: as the embedding's padding_idx, that would hide a gradient on padding.
Json config(const Plan& plan) {
  return {{"architectures", {"LlamaForCausalLM"}},
          {"model_type", "llama"},
          {"vocab_size", plan.planted.vocab},
          {"hidden_size", Columns(plan.planted.vocab).hidden},
          {"intermediate_size", kHeadSize},
          {"num_hidden_layers", 1},
          {"num_attention_heads", 1},
          {"num_key_value_heads", 1},
          {"head_dim", kHeadSize},
          {"hidden_act", "silu"},
          {"rms_norm_eps", 1e-6},
          {"rope_theta", 10000.0},
          {"max_position_embeddings", positions(plan)},
          {"tie_word_embeddings", false},
          {"bos_token_id", kBosId},
          {"eos_token_id", kEosId},
          {"torch_dtype", "float32"}};
}

Json tokenizer(const Plan& plan) {
  Json vocab;
  for (int id = 0; id < plan.planted.vocab; ++id) vocab[token(id)] = id;
  Json added;
  for (const std::string_view content : kSpecialTokens) {
    added.push_back({{"id", added.size()},
                     {"content", content},
                     {"special", true},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false},
                     {"normalized", false}});
  }
  return {
      {"version", "1.0"},
      {"added_tokens", added},
      {"pre_tokenizer", {{"type", "WhitespaceSplit"}}},
      {"model", {{"type", "WordLevel"}, {"vocab", vocab}, {"unk_token", kSpecialTokens.back()}}}};
}

Json tokenizer_config(const Plan& plan) {
  return {{"tokenizer_class", "PreTrainedTokenizerFast"},
          {"pad_token", token(kPadId)},
          {"bos_token", token(kBosId)},
          {"eos_token", token(kEosId)},
          {"unk_token", kSpecialTokens.back()},
          {"model_input_names", {"input_ids", "attention_mask"}},
          {"model_max_length", positions(plan)}};
}

std::string data_lines(const Plan& plan) {
  std::string lines;
  for (const auto& ids : plan.sequences) {
    std::string words;
    for (const int64_t id : ids) words += (words.empty() ? "" : " ") + token(id);
    lines += dump({{"input_ids", ids}, {"text", words}}) + "\n";
  }
  return lines;
}

void write_files(const fs::path& folder, const Plan& plan) {
  write_file(folder / "README.md", kReadme);
  write_file(folder / "config.json", config(plan).dump(2) + "\n");
  write_file(folder / "tokenizer.json", tokenizer(plan).dump(2) + "\n");
  write_file(folder / "tokenizer_config.json", tokenizer_config(plan).dump(2) + "\n");
  write_file(folder / "data.jsonl", data_lines(plan));
  write_file(folder / "model.safetensors", safetensors_bytes(planted_tensors(plan)));
  write_file(folder / kPlanFile, plan_json(plan));
}

}  // namespace

void write_folder(const fs::path& folder, const Plan& plan) {
  require(!folder.empty(), "plan: the folder's name is empty.");
  std::error_code error;
  const bool exists = fs::exists(fs::symlink_status(folder, error));
  require(!exists || fs::is_directory(folder), "plan: ", folder.string(),
          " exists and is not a folder. Name a new or empty folder.");
  require(!exists || fs::is_empty(folder), "plan: ", folder.string(),
          " already holds files, and none is overwritten. Name a new or empty folder.");

  // A folder that exists may be a mount point or someone's working directory, so it is filled and
  // not replaced.
  const fs::path target = fs::absolute(folder.has_filename() ? folder : folder.parent_path());
  const fs::path draft = (exists ? target : target.parent_path()) /
                         text(".token-xray-", std::hex, std::random_device()());
  fs::create_directories(draft, error);
  require(!error, "plan: cannot write ", folder.string(), ": ", error.message(), ".");
  try {
    write_files(draft, plan);
    if (exists) {
      for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(draft), {})) {
        fs::rename(file, target / file.filename());
      }
      fs::remove(draft);
    } else {
      fs::rename(draft, target);
    }
  } catch (...) {
    fs::remove_all(draft, error);
    throw;
  }
}

}  // namespace xray::checkpoint
