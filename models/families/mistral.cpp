// Mistral (arXiv:2310.06825): Llama, with a window in every layer or in none.
#include "models/family.h"

namespace switchyard::models {
namespace {

ModelConfig read_mistral(ConfigReader& file) {
  ModelConfig config = read_decoder(
      file, {.architecture = "MistralForCausalLM", .num_kv_heads = 8, .max_positions = 131072});
  read_heads(file, config);
  config.dense_size = file.size("intermediate_size", 14336, 1 << 18);
  const int64_t window = file.optional_size("sliding_window", 4096).value_or(0);
  for (LayerConfig& layer : config.layers) layer.window = window;
  file.only_if_given("layer_types", nullptr);  // transformers would take it for a Ministral.
  file.only_if_given("attention_bias", false);
  file.only_if_given("mlp_bias", false);
  return config;
}

GgufSpec mistral_gguf(const ModelConfig& config) { return family_named("llama").gguf(config); }

nlohmann::json upcycle_mistral(const ModelConfig& config, int64_t experts) {
  nlohmann::json moe = config.json;
  moe["model_type"] = "mixtral";
  moe["num_local_experts"] = experts;
  return moe;
}

}  // namespace

Family mistral_family() {
  return {.model_types = {"mistral"},
          .read = read_mistral,
          .gguf = mistral_gguf,
          .upcycle = upcycle_mistral};
}

}  // namespace switchyard::models
