#include "tools/command/checkpoint/trained.hpp"

#include <fstream>
#include <set>

#include "tools/command/checkpoint/about_file.hpp"
#include "tools/command/checkpoint/tensors.hpp"
#include "xray/report/json.hpp"
#include "xray/support/files.hpp"

namespace xray::checkpoint {
namespace {

namespace fs = std::filesystem;
using namespace detail;

constexpr uintmax_t kMaxIndexBytes = uintmax_t{16} << 20;

std::vector<fs::path> indexed_files(const fs::path& index) {
  const std::string json = read_file(index, kMaxIndexBytes);
  std::vector<fs::path> files;
  for (const std::string& name : about_file(index, [&] { return shards_in_index(json); })) {
    files.push_back(index.parent_path() / name);
    require(fs::exists(files.back()), "read: the shard ", files.back().string(),
            " is missing, though the index names it.");
  }
  return files;
}

std::vector<fs::path> weight_files(const fs::path& path) {
  require(fs::exists(path), "read: ", path.string(), " does not exist.");
  if (!fs::is_directory(path)) {
    return path.string().ends_with(".index.json") ? indexed_files(path) : std::vector{path};
  }
  // In the order of from_pretrained.
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (fs::exists(path / name)) return weight_files(path / name);
  }
  std::vector<fs::path> files, checkpoints;
  for (const fs::path& entry : std::set<fs::path>(fs::directory_iterator(path), {})) {
    if (entry.extension() == ".safetensors" && !entry.filename().string().starts_with('.')) {
      files.push_back(entry);
    } else if (entry.filename().string().starts_with("checkpoint-") && fs::is_directory(entry)) {
      checkpoints.push_back(entry);
    }
  }
  if (!files.empty()) return files;
  require(!checkpoints.empty(), "read: ", path.string(),
          " holds no .safetensors file. Save the model as safetensors: pickles such as "
          "pytorch_model.bin are not read.");
  require(checkpoints.size() == 1, "read: ", path.string(), " holds ", checkpoints.size(),
          " checkpoints. Name the one that was saved after the first update.");
  return weight_files(checkpoints[0]);
}

std::string shape_text(const std::vector<int64_t>& shape) { return dump(shape).substr(0, 60); }

/// Wrappers for DDP, torch.compile and PEFT put their own prefixes on the names.
void take(const fs::path& path, const std::vector<int64_t>& shape,
          std::map<std::string_view, Tensor>& found) {
  require(fs::is_regular_file(path), "this is not a file.");
  std::ifstream file(path, std::ios::binary);
  for (const auto& [name, entry] : read_entries(file)) {
    for (const std::string_view wanted : {kEmbeddingName, kHeadName}) {
      if (!name.ends_with(wanted)) continue;
      require(!found.contains(wanted), "this is the folder's second ", wanted,
              ". Name the one file that is to be read.");
      require(entry.shape == shape, "the checkpoint comes from another plan or model: its ", wanted,
              " has the shape ", shape_text(entry.shape), ", but this plan's has ",
              shape_text(shape),
              ". Train from this plan's folder, and neither resize nor quantize the model.");
      found[wanted] = read_tensor(file, entry);
    }
  }
}

}  // namespace

std::vector<std::string> shards_in_index(std::string_view json) {
  const nlohmann::json index = parse_json(json);
  return reading_json("index of shards", [&] {
    std::set<std::string> names;
    for (const auto& file : index.at("weight_map")) {
      const fs::path name = *names.insert(file.get<std::string>()).first;
      require(name == name.filename() && name.extension() == ".safetensors" &&
                  name.native().find('\0') == std::string::npos,
              "the index of shards names ", dump(file).substr(0, 80),
              ", which is not a .safetensors file in its own folder.");
    }
    return std::vector(names.begin(), names.end());
  });
}

Trained load_trained(const Plan& plan, const fs::path& path) {
  const std::vector<int64_t> shape{plan.planted.vocab, Columns(plan.planted.vocab).hidden};
  std::map<std::string_view, Tensor> found;
  for (const fs::path& file : weight_files(path)) {
    about_file(file, [&] { take(file, shape, found); });
  }
  require(found.contains(kEmbeddingName), "read: ", path.string(), " holds no ", kEmbeddingName,
          ": it is an adapter, an incomplete checkpoint or another model. Train all of the probe, "
          "without LoRA, and save it under the names that it was loaded with.");
  Trained trained{std::move(found[kEmbeddingName])};
  if (found.contains(kHeadName)) trained.head = std::move(found[kHeadName]);
  // NaN destroys the fingerprint too, and is then reported as the cause.
  const bool finite =
      std::ranges::all_of(trained.embedding.values, [](double x) { return std::isfinite(x); });
  require(!finite || take_fingerprint(plan, trained.embedding), "read: ", path.string(),
          " comes from another plan, or its weights were initialised anew or damaged: they lack "
          "this plan's fingerprint. Give the folder that the trainer loaded.");
  return trained;
}

}  // namespace xray::checkpoint
