#include "models/config.h"

#include "models/config_reader.h"

namespace switchyard::models {
namespace {

using nlohmann::json;

struct Family {
  std::string_view model_type;
  ModelConfig (*read)(ConfigReader&);
};
constexpr Family kFamilies[] = {{"qwen3_moe", read_qwen3_moe}};

ModelConfig read(const Family& family, ConfigReader& file) {
  ModelConfig config = family.read(file);
  file.pass_on({"model_type", "dtype", "torch_dtype", "transformers_version", "use_cache"});
  file.tokens("bos_token_id", config.vocab_size);
  config.end_tokens = file.tokens("eos_token_id", config.vocab_size);
  for (const int64_t id : file.tokens("pad_token_id", config.vocab_size)) config.pad_token = id;

  require(config.num_heads % config.num_kv_heads == 0,
          "num_key_value_heads = {} must divide num_attention_heads = {}", config.num_kv_heads,
          config.num_heads);
  require(config.head_dim % 2 == 0,
          "head_dim = {} must be even, since RoPE turns pairs of channels", config.head_dim);
  require(config.top_k <= config.num_experts, "num_experts_per_tok = {} exceeds num_experts = {}",
          config.top_k, config.num_experts);
  return config;
}

int64_t block_parameters(const ModelConfig& c, int64_t experts) {
  const int64_t attention = 2 * c.hidden_size * c.head_dim * (c.num_heads + c.num_kv_heads);
  const int64_t norms = 2 * c.hidden_size + 2 * c.head_dim;
  return attention + norms + c.hidden_size * (c.num_experts + 3 * experts * c.expert_size);
}

}  // namespace

int64_t ModelConfig::num_parameters() const {
  const int64_t embeddings = (tie_embeddings ? 1 : 2) * vocab_size * hidden_size;
  return num_layers * block_parameters(*this, num_experts) + embeddings + hidden_size;
}

double ModelConfig::flops_per_token(int64_t seq_len) const {
  const int64_t active =
      num_layers * block_parameters(*this, top_k) + (vocab_size + 1) * hidden_size;
  return 6.0 * static_cast<double>(active + num_layers * num_heads * 2 * head_dim * seq_len);
}

ModelConfig parse_model_config(json json) {
  const auto type = json.value("model_type", nlohmann::json());
  for (const Family& family : kFamilies) {
    if (type != family.model_type) continue;
    ConfigReader file(json);
    ModelConfig config = read(family, file);
    config.json = std::move(json);
    return config;
  }
  require(!type.is_null(), "model_type is missing; set it to {}", kFamilies[0].model_type);
  reject("model_type = {} is not supported yet; only {} is", type.dump(), kFamilies[0].model_type);
}

std::vector<std::string> model_config_keys() {
  std::vector<std::string> keys;
  for (const Family& family : kFamilies) {
    json defaults = json::object();
    ConfigReader file(defaults);
    read(family, file);
    keys.insert(keys.end(), file.keys_read().begin(), file.keys_read().end());
  }
  return keys;
}

json merge_model_config(json base, const json& overrides) {
  if (overrides.contains("num_experts")) base.erase("num_local_experts");
  if (overrides.contains("num_local_experts")) base.erase("num_experts");
  if (overrides.contains("rope_theta") && base.value("rope_parameters", json()).is_object()) {
    base["rope_parameters"]["rope_theta"] = overrides["rope_theta"];
  }
  if (!overrides.empty()) base.update(overrides, /*merge_objects=*/true);
  return base;
}

}  // namespace switchyard::models
