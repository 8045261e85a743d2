// Llama (arXiv:2407.21783), and the many models that borrow its model_type, such as SmolLM2.
#include "models/family.h"

namespace switchyard::models {

ModelConfig read_llama(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "LlamaForCausalLM"});
  require(config.hidden_size % config.num_heads == 0,
          "num_attention_heads = {} must divide hidden_size = {}, or transformers would refuse it",
          config.num_heads, config.hidden_size);
  read_heads(file, config);
  config.attention.has_biases = file.flag("attention_bias", false);
  config.dense_size = file.size("intermediate_size", 11008, 1 << 18);
  config.dense_has_biases = file.flag("mlp_bias", false);
  file.only_if_given("sliding_window", nullptr);
  file.pass_on({"pretraining_tp"});
  return config;
}

}  // namespace switchyard::models
