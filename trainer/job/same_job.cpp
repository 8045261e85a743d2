#include "trainer/job/same_job.h"

#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "trainer/objectives/objective.h"

namespace switchyard::trainer {
namespace {

using nlohmann::json;

std::string describe(const data::Corpus& corpus) {
  return fmt::format("{} tokens with hash {:016x}", corpus.num_tokens(), corpus.fingerprint());
}

json model_identity(const Inputs& inputs) {
  json model = {{"config", inputs.config.json}, {"path", nullptr}};
  if (inputs.weights) model["path"] = describe_weights(*inputs.weights);
  return model;
}

json adapter_identity(const Inputs& inputs) {
  return inputs.adapter ? json(fmt::format("an adapter with hash {:016x}", inputs.adapter->hash))
                        : json();
}

}  // namespace

std::string describe_weights(const models::WeightFiles& weights) {
  return fmt::format("weights with hash {:016x}", weights.fingerprint());
}

json identity(const Inputs& inputs) {
  const Json all = inputs.job.values();
  json kept;
  for (const char* section : {"training", "optimizer", "lr_scheduler"})
    kept[section] = all[section];
  if (const std::string& objective = inputs.job.training.objective; all.contains(objective)) {
    kept[objective] = all[objective];
    kept[objective].update(inputs.objective().file_contents());
  }
  if (inputs.job.lora.is_on()) {
    kept["lora"] = all["lora"];
    kept["lora"]["path"] = adapter_identity(inputs);
  }
  kept["debug"]["seed"] = inputs.job.debug.seed;
  kept["training"].erase("local_batch_size");
  kept["training"]["mixed_precision_param"] = c10::getDtypeNames(inputs.compute_dtype).first;
  for (const char* key : {"aux_loss_coeff", "aux_loss_scope", "z_loss_coeff", "load_balance_coeff",
                          "capacity_factor"})
    kept["moe"][key] = all["moe"][key];
  kept["checkpoint"] = {{"export_dtype", c10::getDtypeNames(inputs.export_dtype).first}};
  kept["model"] = model_identity(inputs);
  kept["data"] = {{"shuffle", inputs.job.data.shuffle}, {"train", describe(inputs.train)}};
  return kept;
}

json settings_without_paths(const Job& job) {
  json all = job.values();
  all["job"].erase("dump_folder");
  all["model"].erase("path");
  all["lora"].erase("path");
  for (const auto& [name, objective] : job.objectives) {
    const json files = objective().file_contents();
    for (const auto& [key, content] : files.items()) all[name].erase(key);
  }
  for (const char* key : {"train", "validation", "tokenizer", "cache_dir"}) all["data"].erase(key);
  for (const char* key : {"file", "name"}) all["data"]["chat_template"].erase(key);
  all["quantize"].erase("dataset");
  return all;
}

json contents(const Inputs& inputs) {
  json all = {{"model", model_identity(inputs)}, {"data", {{"train", describe(inputs.train)}}}};
  all["training"]["global_batch_size"] =
      inputs.job.training.global_batch_size;  // It may be derived.
  all["lora"]["path"] = adapter_identity(inputs);
  all[inputs.job.training.objective] = inputs.objective().file_contents();
  if (inputs.validation) all["data"]["validation"] = describe(*inputs.validation);
  return all;
}

std::optional<Difference> find_difference(const json& first, const json& second) {
  if (first == second) return std::nullopt;
  if (!first.is_object() || !second.is_object()) return Difference{"", first.dump(), second.dump()};
  std::set<std::string> names;
  for (const json* object : {&first, &second}) {
    for (const auto& [name, value] : object->items()) names.insert(name);
  }
  for (const std::string& name : names) {
    auto found = find_difference(first.value(name, json()), second.value(name, json()));
    if (!found) continue;
    found->key = found->key.empty() ? name : fmt::format("{}.{}", name, found->key);
    return found;
  }
  return std::nullopt;
}

void require_agreement(const json& mine, const parallel::World& world) {
  std::vector<uint8_t> bytes = json::to_cbor(mine);
  const uint64_t hash = hash_bytes({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  const at::Tensor summaries = world.all().all_gather(
      at::tensor({static_cast<int64_t>(hash), std::ssize(bytes)}, at::kLong).unsqueeze(0));
  if (summaries.eq(summaries[0]).all().item<bool>()) return;

  bytes.resize(summaries[0][1].item<int64_t>());
  world.all().broadcast(at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte), 0);
  world.together([&] {
    if (const auto found = find_difference(json::from_cbor(bytes), mine)) {
      reject("the ranks were given different jobs: {} is {} on rank 0, but {}", found->key,
             found->first, found->second);
    }
  });
}

}  // namespace switchyard::trainer
