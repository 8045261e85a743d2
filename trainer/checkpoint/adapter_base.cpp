#include "trainer/checkpoint/adapter_base.h"

#include "hub/hub.h"
#include "trainer/job/job_changes.h"

namespace switchyard::trainer {
namespace {

constexpr const char* kBaseFile = "base.json";

bool has_base(const CheckpointReader& checkpoint, const models::WeightFiles& weights) {
  return recorded_value(checkpoint.manifest().job, "model.path") == describe_weights(weights);
}

}  // namespace

std::string base_name(const Inputs& inputs) {
  const std::string given = inputs.job.model.path.value_or("");
  return fs::is_directory(given) ? fs::canonical(given).string() : given;
}

void write_base_name(const fs::path& checkpoint, const Inputs& inputs) {
  if (inputs.job.lora.is_on()) write_json(checkpoint / kBaseFile, {{"path", base_name(inputs)}});
}

models::LoraConfig recorded_lora(const Manifest& manifest) {
  LoraSettings lora;
  nlohmann::json section = member(manifest.job, "lora");
  if (!section.is_object()) return {};
  section.erase("path");
  Options options;
  lora.declare(options);
  options.read(parse_yaml_flag(section.dump()));
  return static_cast<const models::LoraConfig&>(lora);
}

void require_same_base(const CheckpointReader& checkpoint, const Inputs& inputs) {
  const std::string folder = checkpoint.folder().string();
  const bool had_adapters = recorded_lora(checkpoint.manifest()).is_on();
  require(had_adapters == inputs.job.lora.is_on(),
          "lora.r cannot go {} 0 after {}; export that checkpoint, and give the result to a new "
          "job as model.path",
          had_adapters ? "to" : "above", folder);
  require(!had_adapters || (inputs.weights && has_base(checkpoint, *inputs.weights)),
          "{} holds an adapter of another base than model.path; its {} names the right one", folder,
          kBaseFile);
}

models::WeightFiles open_base(const CheckpointReader& checkpoint, models::ModelConfig config,
                              const std::string& given) {
  const nlohmann::json recorded = read_json_object(checkpoint.folder() / kBaseFile)["path"];
  const std::string name =
      given.empty() && recorded.is_string() ? recorded.get<std::string>() : given;
  const char* key =
      given.empty() ? "the checkpoint's base, which export's --base overrides," : "--base";
  const fs::path folder = hub::resolve(name, key, hub::Wanted::kWeights);
  const models::ModelConfig stored = models::read_model_config(folder, key);
  if (stored.json.contains("quantization_config"))
    config.json["quantization_config"] = stored.json["quantization_config"];
  const int64_t new_tokens = std::max<int64_t>(config.vocab_size - stored.vocab_size, 0);
  models::WeightFiles weights(folder, std::move(config), models::WeightFiles::Change::kNone,
                              new_tokens);
  require(has_base(checkpoint, weights),
          "{} holds an adapter of other weights than those now at {}; give export the right ones "
          "with --base",
          checkpoint.folder().string(), name);
  return weights;
}

}  // namespace switchyard::trainer
