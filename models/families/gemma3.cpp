// Gemma 3 (arXiv:2503.19786): windows in five layers of six, and zero-centred norms.
#include "models/families/shared/gemma.h"

namespace switchyard::models {
namespace {

// transformers 5 has a section for each type of layer, and transformers 4 has three keys.
nlohmann::json read_rope_sections(ConfigReader& file) {
  nlohmann::json all = file.peek("rope_parameters");
  const auto take = [&](const char* key, const char* layer_type, const nlohmann::json& values) {
    require(values.is_object() && (all.is_null() || all.is_object()),
            "{} and rope_parameters must be sections", key);
    for (const auto& [name, value] : values.items()) {
      const nlohmann::json& other = member(member(all, layer_type), name.c_str());
      require(other.is_null() || other == value,
              "{} and rope_parameters.{}.{} are one setting, but differ; set one of them to null",
              key, layer_type, name);
    }
    all[layer_type].merge_patch(values);
  };
  if (const nlohmann::json scaling = file.peek("rope_scaling"); !scaling.is_null())
    take("rope_scaling", "full_attention", scaling);
  for (const auto& [key, layer_type] : {std::pair("rope_theta", "full_attention"),
                                        std::pair("rope_local_base_freq", "sliding_attention")}) {
    if (const auto theta = file.optional_real(key)) take(key, layer_type, {{"rope_theta", *theta}});
  }
  return all;
}

ModelConfig read_gemma3(ConfigReader& file) {
  ModelConfig config =
      read_gemma(file, "Gemma3ForCausalLM", /*vocab_size=*/262208, /*num_layers=*/26,
                 /*window=*/4096, file.size("sliding_window_pattern", 6));
  file.only_if_given("use_bidirectional_attention", false);
  config.centres_norms = true;
  config.attention.scale = 1 / std::sqrt(file.size("query_pre_attn_scalar", 256));
  nlohmann::json sections = read_rope_sections(file);
  config.rope = read_rope_of_layers(sections, "full_attention", config.head_dim, 1e6);
  config.window_rope = read_rope_of_layers(sections, "sliding_attention", config.head_dim, 1e4);
  if (!file.peek("rope_parameters").is_null()) file.write("rope_parameters", sections);
  return config;
}

GgufSpec gemma3_gguf(const ModelConfig& config) {
  constexpr int64_t kPattern = 6;
  constexpr int64_t kLayersOf27B = 62;
  bool is_regular = true;
  for (int64_t i = 0; i < config.num_layers; ++i)
    is_regular &= (config.layers[i].window == 0) == ((i + 1) % kPattern == 0);
  const int64_t scalar =
      config.num_layers == kLayersOf27B ? config.hidden_size / config.num_heads : config.head_dim;
  GgufSpec spec = gemma_gguf(config, "gemma3");
  spec.limits.insert(spec.limits.end(),
                     {{is_regular, "with full_attention in every sixth layer alone"},
                      {config.rope.unrotated_pairs == 0, "without the rope_type proportional"},
                      {config.json.at("query_pre_attn_scalar") == scalar,
                       fmt::format("with query_pre_attn_scalar = {}", scalar)}});
  return spec;
}

}  // namespace

Family gemma3_family() {
  return {.model_types = {"gemma3_text"},
          .read = read_gemma3,
          .gguf = gemma3_gguf,
          .wrapper = Wrapper{"gemma3", "gemma3_text", "language_model.model."}};
}

}  // namespace switchyard::models
