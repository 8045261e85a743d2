// GLM-4.7-Flash: DeepSeek-V3's layers at other sizes.
#include "models/families/shared/deepseek.h"

namespace switchyard::models {
namespace {

ModelConfig read_glm4_moe_lite(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "Glm4MoeLiteForCausalLM",
                                           .vocab_size = 154880,
                                           .hidden_size = 2048,
                                           .num_layers = 47,
                                           .num_heads = 20,
                                           .max_positions = 202752,
                                           .norm_eps = 1e-5});
  read_latent_attention(file, config, {.query_rank = 768, .plain_dim = 192, .value_dim = 256});
  read_shared_experts(file, config,
                      {.count = 64,
                       .top_k = 4,
                       .size = 1536,
                       .dense_size = 10240,
                       .dense_layers = 1,
                       .has_layer_list = true});
  read_biased_router(file, config, {.scale = 1.8, .groups = 1, .groups_kept = 1});
  read_prediction_layer(file, config);
  return config;
}

}  // namespace

Family glm4_moe_lite_family() {
  return {.model_types = {"glm4_moe_lite"},
          .read = read_glm4_moe_lite,
          .gguf = deepseek2_gguf,
          .serving = latent_serving()};
}

}  // namespace switchyard::models
