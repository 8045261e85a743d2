// GLM-4.5 to 4.7 (arXiv:2508.06471): grouped-query attention with partial RoPE, and DeepSeek-V3's
// experts.
#include "models/families/shared/deepseek.h"

namespace switchyard::models {
namespace {

ModelConfig read_glm4_moe(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "Glm4MoeForCausalLM",
                                           .vocab_size = 151552,
                                           .num_layers = 46,
                                           .num_heads = 96,
                                           .num_kv_heads = 8,
                                           .max_positions = 131072,
                                           .norm_eps = 1e-5});
  // The published heads do not share out the width.
  read_heads(file, config,
             {.head_dim = config.hidden_size % config.num_heads == 0 ? 0 : 128,
              .partial_rotary_factor = 0.5});
  config.attention.has_biases = file.flag("attention_bias", false);
  config.attention.omits_output_bias = true;
  if (file.flag("use_qk_norm", false)) config.attention.qk_norm = AttentionConfig::Norm::kEachHead;
  read_shared_experts(file, config,
                      {.count = 128, .size = 1408, .dense_size = 10944, .dense_layers = 1});
  read_biased_router(file, config, {.scale = 1, .groups = 1, .groups_kept = 1});
  read_prediction_layer(file, config);
  return config;
}

GgufSpec glm4_moe_gguf(const ModelConfig& config) {
  GgufSpec spec{.architecture = "glm4moe",
                .graph = {.attention_biases = true, .own_router = true},
                .limits = {{config.num_experts > 0, "with experts in some layer"}},
                .tensors = {{"post_attention_layernorm", {{.role = "post_attention_norm"}}}}};
  describe_shared_experts(config, spec);
  return spec;
}

}  // namespace

Family glm4_moe_family() {
  return {.model_types = {"glm4_moe"},
          .read = read_glm4_moe,
          .gguf = glm4_moe_gguf,
          .implies_prediction_layer = true};
}

}  // namespace switchyard::models
