// DeepSeek-V3.2 (arXiv:2512.02556): DeepSeek-V3 with sparse attention.
#include "models/families/shared/deepseek.h"

namespace switchyard::models {
namespace {

ModelConfig read_deepseek_v32(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "DeepseekV32ForCausalLM",
                                           .vocab_size = 129280,
                                           .hidden_size = 7168,
                                           .num_layers = 61,
                                           .num_heads = 128,
                                           .max_positions = 163840});
  read_latent_attention(file, config, {.has_interleave_key = false},
                        IndexerDefaults{.heads = 64, .is_interleaved = false});
  read_shared_experts(file, config, {.has_layer_list = true});
  read_biased_router(file, config, {});
  read_prediction_layer(file, config);
  return config;
}

GgufSpec deepseek_v32_gguf(const ModelConfig& config) { return latent_gguf(config, "deepseek32"); }

}  // namespace

Family deepseek_v32_family() {
  return {.model_types = {"deepseek_v32"},
          .read = read_deepseek_v32,
          .gguf = deepseek_v32_gguf,
          .serving = latent_serving()};
}

}  // namespace switchyard::models
