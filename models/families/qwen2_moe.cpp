// Qwen2-MoE (arXiv:2407.10671): routed experts, and a shared one with a gate of its own.
#include "models/families/shared/qwen.h"

namespace switchyard::models {
namespace {

ModelConfig read_qwen2_moe(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "Qwen2MoeForCausalLM",
                                           .vocab_size = 151936,
                                           .hidden_size = 2048,
                                           .num_layers = 24,
                                           .num_heads = 16,
                                           .max_positions = 32768});
  read_heads(file, config);
  config.attention = {.has_biases = file.flag("qkv_bias", true), .omits_output_bias = true};
  read_qwen_windows(file, config,
                    [](int64_t layer, int64_t most) { return layer % 2 == 0 && layer < most; });
  read_qwen_experts(file, config, /*count=*/60, /*top_k=*/4, /*size=*/1408);
  config.router.normalizes = file.flag("norm_topk_prob", false);
  read_gated_shared_expert(file, config, 5632);
  read_dense_layers(file, config, 5632);
  return config;
}

GgufSpec qwen2_moe_gguf(const ModelConfig& config) {
  GgufSpec spec{.architecture = "qwen2moe",
                .graph = {.attention_biases = true},
                .limits = {heads_fill_the_width(config),
                           {!config.router.normalizes, "with norm_topk_prob = false"}},
                .needs_own_head = true};
  describe_gated_shared_expert(config, spec);
  return spec;
}

}  // namespace

Family qwen2_moe_family() {
  return {.model_types = {"qwen2_moe"},
          .read = read_qwen2_moe,
          .gguf = qwen2_moe_gguf,
          .serving = {.floats = {".shared_expert_gate."}}};
}

}  // namespace switchyard::models
