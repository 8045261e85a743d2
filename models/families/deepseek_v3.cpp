// DeepSeek-V3 (arXiv:2412.19437): latent attention, shared experts, and a router that is balanced
// by a bias.
#include "models/families/shared/deepseek.h"

namespace switchyard::models {
namespace {

ModelConfig read_deepseek_v3(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "DeepseekV3ForCausalLM",
                                           .vocab_size = 129280,
                                           .hidden_size = 7168,
                                           .num_layers = 61,
                                           .num_heads = 128,
                                           .max_positions = 4096});
  read_latent_attention(file, config, {});
  read_shared_experts(file, config, {});
  read_biased_router(file, config, {});
  read_prediction_layer(file, config);
  return config;
}

}  // namespace

Family deepseek_v3_family() {
  return {.model_types = {"deepseek_v3"},
          .read = read_deepseek_v3,
          .gguf = deepseek2_gguf,
          .serving = latent_serving(),
          .implies_prediction_layer = true};
}

}  // namespace switchyard::models
