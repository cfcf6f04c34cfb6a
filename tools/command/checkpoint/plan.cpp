#include "tools/command/checkpoint/plan.hpp"

#include <algorithm>
#include <cmath>

#include "tools/command/checkpoint/about_file.hpp"
#include "tools/command/checkpoint/tensors.hpp"
#include "tools/command/checkpoint/update.hpp"
#include "xray/report/json.hpp"
#include "xray/support/files.hpp"

namespace xray::checkpoint {
namespace {

using namespace detail;

constexpr std::string_view kFormat = "token-xray-plan";
constexpr int kVersion = 1;
constexpr uintmax_t kMaxPlanBytes = uintmax_t{64} << 20;
constexpr int kFirstTracer = kReservedIds + kNeverTargets;
constexpr int kMaxVocab = 8192;
constexpr int kMaxFineShift = 32;

std::vector<int64_t> lengths_of(const Plan& plan) {
  std::vector<int64_t> lengths;
  for (const auto& sequence : plan.sequences) lengths.push_back(std::ssize(sequence));
  return lengths;
}

/// Under a token mean, the largest fine gradient is to be an eighth to a quarter of Adam's eps.
int fine_shift_for(const Batch& batch) {
  std::vector<int> inputs(batch.vocab);
  for (const Pair& pair : batch.pairs) ++inputs[pair.input];
  // A cell holds one target, or a sink's share of all targets that follow one id.
  const double largest = std::max(1.0, std::ranges::max(inputs) / 2.0) / batch.pairs.size();
  return std::ceil(std::log2(4 * largest * kCoarseShare / kAdamEps));
}

void require_sound(const Plan& plan) {
  const ProbeWeights& planted = plan.planted;
  const auto tracer = [&](int64_t id) {
    return id == kEosId || (id >= kFirstTracer && id < planted.vocab);
  };
  require(
      planted.vocab > kFirstTracer && planted.vocab <= kMaxVocab &&
          planted.logits.size() == kCarriers * planted.carrier.size() &&
          std::ranges::max(planted.carrier) < kCarriers &&
          std::ranges::all_of(planted.logits, [](double z) { return std::abs(z) < 32; }) &&
          plan.fine_shift > 0 && plan.fine_shift <= kMaxFineShift &&
          std::ranges::all_of(plan.sequences,
                              [&](const auto& ids) { return std::ranges::all_of(ids, tracer); }),
      "the plan is damaged: an id, a carrier or a logit is missing or out of range.");
  require_lengths("the plan is damaged", lengths_of(plan));
}

}  // namespace

Plan make_plan(const std::vector<int64_t>& lengths) {
  const Batch batch = make_batch(make_layout("plan", lengths, {.ends_with_eos = true}));
  // The trainer's type is not known yet, so the logits must suit the coarsest.
  return {batch.sequences, make_probe_weights(batch, {.stored = Precision::bfloat16}),
          fine_shift_for(batch)};
}

uint64_t fingerprint(const Plan& plan) {
  // FNV-1a, over whole numbers instead of bytes.
  uint64_t hash = 0xcbf29ce484222325;
  const auto add = [&](int64_t value) { hash = (hash ^ value) * 0x100000001b3; };
  for (const auto& sequence : plan.sequences) {
    add(std::ssize(sequence));
    std::ranges::for_each(sequence, add);
  }
  std::ranges::for_each(plan.planted.carrier, add);
  for (const double logit : plan.planted.logits) add(std::llround(logit * 0x1p32));
  add(plan.fine_shift);
  return hash;
}

Batch batch_of(const Plan& plan, bool adds_bos, bool adds_eos) {
  Batch batch{.starts = {0}, .vocab = plan.planted.vocab};
  batch.layout =
      make_layout("read", lengths_of(plan), {.adds_bos = adds_bos, .adds_eos = adds_eos});
  for (size_t i = 0; i < plan.sequences.size(); ++i) {
    std::ranges::copy(plan.sequences[i], &batch.layout.slots[batch.starts[i] + adds_bos]);
    batch.starts.push_back(batch.starts[i] + batch.layout.lengths[i]);
  }
  list_targets(batch);
  return batch;
}

std::string plan_json(const Plan& plan) {
  return dump({{"format", kFormat},
               {"schemaVersion", kVersion},
               {"fingerprint", text(std::hex, fingerprint(plan))},
               {"sequences", plan.sequences},
               {"carriers", plan.planted.carrier},
               {"logits", plan.planted.logits},
               {"fineShift", plan.fine_shift}}) +
         "\n";
}

Plan plan_from_json(std::string_view source) {
  const nlohmann::json json = parse_json(source);
  require(json.is_object() && json.contains("format") && json.at("format") == kFormat,
          "the JSON is not a Token X-ray plan. `token-xray plan` makes one.");
  return reading_json("plan", [&] {
    require_version(json, "plan", kVersion);
    const nlohmann::json whole = {json.at("sequences"), json.at("carriers"), json.at("fineShift")};
    const auto is_whole = [](const auto& self, const nlohmann::json& value) -> bool {
      if (!value.is_array()) return value.is_number_unsigned() && value < kMaxVocab;
      return std::ranges::all_of(value, [&](const auto& part) { return self(self, part); });
    };
    require(is_whole(is_whole, whole),
            "the plan is damaged: its ids, carriers and fineShift must be whole numbers below ",
            kMaxVocab, ".");
    Plan plan;
    json.at("sequences").get_to(plan.sequences);
    json.at("carriers").get_to(plan.planted.carrier);
    json.at("logits").get_to(plan.planted.logits);
    json.at("fineShift").get_to(plan.fine_shift);
    plan.planted.vocab = plan.planted.carrier.size();
    require_sound(plan);
    require(json.at("fingerprint") == text(std::hex, fingerprint(plan)),
            "the plan is damaged: it no longer matches its fingerprint. Make it again with "
            "`token-xray plan`.");
    return plan;
  });
}

Plan load_plan(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / kPlanFile;
  require(std::filesystem::is_directory(folder), "read: ", folder.string(), " is not a folder.");
  require(std::filesystem::exists(path), "read: ", folder.string(), " holds no ", kPlanFile,
          ". Give the folder that `token-xray plan` made first, and the trained one second.");
  const std::string json = read_file(path, kMaxPlanBytes);
  return about_file(path, [&] { return plan_from_json(json); });
}

}  // namespace xray::checkpoint
