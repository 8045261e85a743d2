#include "models/family.h"

namespace switchyard::models {

using nlohmann::json;

ModelConfig read_decoder(ConfigReader& file, const DecoderDefaults& defaults) {
  ModelConfig config;
  config.vocab_size = file.size("vocab_size", defaults.vocab_size);
  config.hidden_size = file.size("hidden_size", defaults.hidden_size, 1 << 16);
  config.num_layers = file.size("num_hidden_layers", defaults.num_layers, 1 << 10);
  config.layers.resize(config.num_layers);
  config.max_positions = file.size("max_position_embeddings", defaults.max_positions, INT32_MAX);
  config.tie_embeddings = file.flag("tie_word_embeddings", defaults.tie_embeddings);
  config.norm_eps = file.real("rms_norm_eps", defaults.norm_eps);
  config.init_std = file.real("initializer_range", 0.02);

  config.num_heads = file.size("num_attention_heads", defaults.num_heads, 1 << 12);
  config.num_kv_heads = file.size(
      "num_key_value_heads", defaults.num_kv_heads > 0 ? defaults.num_kv_heads : config.num_heads);
  require(config.num_heads % config.num_kv_heads == 0,
          "num_key_value_heads = {} must divide num_attention_heads = {}", config.num_kv_heads,
          config.num_heads);

  const auto tokens = [&](const char* key) {
    return file.indices(key, "vocab_size", config.vocab_size);
  };
  const auto token = [&](const char* key) -> std::optional<int64_t> {
    if (file.peek(key) == -1) return std::nullopt;  // As early conversions of Llama have it.
    require(!file.peek(key).is_array(), "{} must be one token, not a list", key);
    const std::vector<int64_t> ids = tokens(key);
    return ids.empty() ? std::nullopt : std::optional(ids[0]);
  };
  token("bos_token_id");
  config.end_tokens = tokens("eos_token_id");
  config.pad_token = token("pad_token_id");

  file.only("architectures", json::array({defaults.architecture}));
  file.only(defaults.activation_key, defaults.hidden_act);
  file.only("attention_dropout", 0.0);
  file.only_if_given("is_causal", true);
  file.pass_on(
      {"dtype", "torch_dtype", "transformers_version", "use_cache", "quantization_config"});
  return config;
}

void read_heads(ConfigReader& file, ModelConfig& config, const HeadDefaults& defaults) {
  const int64_t share = config.hidden_size / config.num_heads;
  config.head_dim =
      file.size("head_dim", defaults.head_dim > 0 ? defaults.head_dim : share, 1 << 12);
  require(config.head_dim % 2 == 0,
          "head_dim = {} must be even, since RoPE turns pairs of channels", config.head_dim);
  config.value_dim = config.head_dim;
  read_rope(file, config, config.head_dim, defaults);
}

void read_experts(ConfigReader& file, ModelConfig& config, const ExpertDefaults& defaults) {
  for (const char* alias : kExpertCountKeys) file.also_spelt(defaults.count_key, alias);
  config.num_experts = file.size(defaults.count_key, defaults.count, 1 << 14);
  config.top_k = file.size(defaults.top_k_key, defaults.top_k);
  require(config.top_k <= config.num_experts, "{} = {} exceeds {} = {}", defaults.top_k_key,
          config.top_k, defaults.count_key, config.num_experts);
  config.expert_size = file.size(defaults.size_key, defaults.size, 1 << 18);
  for (LayerConfig& layer : config.layers) layer.has_experts = true;
  file.pass_on({"output_router_logits"});
  if (file.has("output_router_logits")) file.flag("output_router_logits", false);
}

std::vector<bool> read_layer_list(ConfigReader& file, const ModelConfig& config, const char* key,
                                  const char* first, const char* second,
                                  const std::function<bool(int64_t)>& otherwise) {
  const json types = file.peek(key);
  require(types.is_null() || (types.is_array() && std::ssize(types) == config.num_layers),
          "{} must have an entry for each of num_hidden_layers = {}, or be null", key,
          config.num_layers);
  std::vector<bool> is_second(config.num_layers);
  for (int64_t i = 0; i < config.num_layers; ++i) {
    if (!types.is_null() && types[i] != first && types[i] != second)
      reject("{}: {} is not supported; only {} and {} are", key, types[i].dump(), first, second);
    is_second[i] = types.is_null() ? otherwise(i) : types[i] == second;
  }
  return is_second;
}

void read_layer_types(ConfigReader& file, ModelConfig& config, std::optional<int64_t> window,
                      const std::function<bool(int64_t)>& slide) {
  const std::vector<bool> slides =
      read_layer_list(file, config, "layer_types", "full_attention", "sliding_attention",
                      [&](int64_t layer) { return window && slide(layer); });
  for (int64_t i = 0; i < config.num_layers; ++i) {
    if (!slides[i]) continue;
    require(window.has_value(), "layer_types has sliding_attention, but no sliding_window is on");
    config.layers[i].window = window.value_or(0);
  }
}

}  // namespace switchyard::models
