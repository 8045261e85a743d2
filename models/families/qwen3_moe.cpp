// Qwen3-MoE (Qwen3 Technical Report, arXiv:2505.09388).
#include "models/families/shared/qwen.h"

namespace switchyard::models {
namespace {

ModelConfig read_qwen3_moe(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "Qwen3MoeForCausalLM",
                                           .vocab_size = 151936,
                                           .hidden_size = 2048,
                                           .num_layers = 24,
                                           .num_kv_heads = 4,
                                           .max_positions = 32768});
  read_heads(file, config);
  config.attention.qk_norm = AttentionConfig::Norm::kEachHead;
  config.attention.has_biases = file.flag("attention_bias", false);
  if (file.flag("use_sliding_window", false)) {
    const int64_t window = file.optional_size("sliding_window", 4096).value_or(0);
    for (LayerConfig& layer : config.layers) layer.window = window;
  }
  file.pass_on({"sliding_window", "max_window_layers"});

  read_qwen_experts(file, config, /*count=*/128, /*top_k=*/8, /*size=*/768);
  config.router.normalizes = file.flag("norm_topk_prob", false);
  read_dense_layers(file, config, 6144);
  return config;
}

GgufSpec qwen3_moe_gguf(const ModelConfig& config) {
  return {.architecture = "qwen3moe",
          .limits = {experts_in_every_layer(config),
                     {config.router.normalizes, "with norm_topk_prob = true"}}};
}

}  // namespace

Family qwen3_moe_family() {
  return {.model_types = {"qwen3_moe"}, .read = read_qwen3_moe, .gguf = qwen3_moe_gguf};
}

}  // namespace switchyard::models
