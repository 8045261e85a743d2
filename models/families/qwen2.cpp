// Qwen2 and Qwen2.5 (arXiv:2407.10671).
#include "models/families/shared/qwen.h"

namespace switchyard::models {
namespace {

ModelConfig read_qwen2(ConfigReader& file) {
  ModelConfig config = read_decoder(
      file, {.architecture = "Qwen2ForCausalLM", .vocab_size = 151936, .max_positions = 32768});
  read_heads(file, config);
  config.attention = {.has_biases = true, .omits_output_bias = true};
  config.dense_size = file.size("intermediate_size", 22016, 1 << 18);
  read_qwen_windows(file, config, std::greater_equal());
  file.only_if_given("use_mrope", false);
  file.only_if_given("dual_chunk_attention_config", nullptr);
  return config;
}

GgufSpec qwen2_gguf(const ModelConfig& config) {
  return {.architecture = "qwen2",
          .graph = {.attention_biases = true},
          .limits = {heads_fill_the_width(config)}};
}

}  // namespace

Family qwen2_family() { return {.model_types = {"qwen2"}, .read = read_qwen2, .gguf = qwen2_gguf}; }

}  // namespace switchyard::models
