// The dense Qwen3 (Qwen3 Technical Report, arXiv:2505.09388).
#include "models/family.h"

namespace switchyard::models {

ModelConfig read_qwen3(ConfigReader& file) {
  ModelConfig config = read_decoder(
      file, {.architecture = "Qwen3ForCausalLM", .vocab_size = 151936, .max_positions = 32768});
  read_heads(file, config, {.head_dim = 128});
  config.attention.qk_norm = AttentionConfig::Norm::kEachHead;
  config.attention.has_biases = file.flag("attention_bias", false);
  config.dense_size = file.size("intermediate_size", 22016, 1 << 18);

  std::optional<int64_t> window;
  if (file.flag("use_sliding_window", false)) window = file.optional_size("sliding_window", 4096);
  file.pass_on({"sliding_window"});
  const int64_t first_sliding = file.count("max_window_layers", 28);
  read_layer_types(file, config, window, [&](int64_t layer) { return layer >= first_sliding; });
  return config;
}

}  // namespace switchyard::models
