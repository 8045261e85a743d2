// The dense Qwen3 (Qwen3 Technical Report, arXiv:2505.09388).
#include "models/families/shared/qwen.h"

namespace switchyard::models {
namespace {

ModelConfig read_qwen3(ConfigReader& file) {
  ModelConfig config = read_decoder(
      file, {.architecture = "Qwen3ForCausalLM", .vocab_size = 151936, .max_positions = 32768});
  read_heads(file, config, {.head_dim = 128});
  config.attention.qk_norm = AttentionConfig::Norm::kEachHead;
  config.attention.has_biases = file.flag("attention_bias", false);
  config.dense_size = file.size("intermediate_size", 22016, 1 << 18);
  read_qwen_windows(file, config, std::greater_equal());
  return config;
}

GgufSpec qwen3_gguf(const ModelConfig& /*config*/) { return {.architecture = "qwen3"}; }

nlohmann::json upcycle_qwen3(const ModelConfig& config, int64_t experts) {
  const int64_t window = config.layers[0].window;
  require(std::ranges::count(config.layers, window, &LayerConfig::window) == config.num_layers,
          "model.upcycle makes a Qwen3-MoE of a Qwen3, and that has no layer_types: either all its "
          "layers have a sliding_window, or none");
  nlohmann::json moe = config.json;
  moe["model_type"] = "qwen3_moe";
  moe["num_experts"] = experts;
  moe["moe_intermediate_size"] = config.dense_size;
  moe["norm_topk_prob"] = true;
  moe["use_sliding_window"] = window > 0;
  moe.erase("layer_types");
  return moe;
}

}  // namespace

Family qwen3_family() {
  return {
      .model_types = {"qwen3"}, .read = read_qwen3, .gguf = qwen3_gguf, .upcycle = upcycle_qwen3};
}

}  // namespace switchyard::models
