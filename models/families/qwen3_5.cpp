// Qwen3.5, dense or with experts: Qwen3-Next's layers, published with a vision tower around them.
#include "models/families/shared/qwen.h"

namespace switchyard::models {
namespace {

ModelConfig read_qwen3_5(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "Qwen3_5ForCausalLM",
                                           .vocab_size = 248320,
                                           .num_heads = 16,
                                           .num_kv_heads = 4,
                                           .max_positions = 32768});
  read_hybrid_mixers(file, config, Hybrid::kQwen35);
  config.dense_size = file.size("intermediate_size", 12288, 1 << 18);
  return config;
}

ModelConfig read_qwen3_5_moe(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "Qwen3_5MoeForCausalLM",
                                           .vocab_size = 248320,
                                           .hidden_size = 2048,
                                           .num_layers = 40,
                                           .num_heads = 16,
                                           .num_kv_heads = 2,
                                           .max_positions = 32768});
  read_hybrid_mixers(file, config, Hybrid::kQwen35);
  read_qwen_experts(file, config, /*count=*/256, /*top_k=*/8, /*size=*/512);
  config.router.normalizes = true;
  file.only_if_given("norm_topk_prob", true);
  file.only_if_given("mlp_only_layers", nlohmann::json::array());
  read_gated_shared_expert(file, config, 512);
  return config;
}

// How the frequencies are dealt to time, height and width.
std::vector<int32_t> mrope_sections(const ModelConfig& config) {
  const auto pairs = static_cast<int32_t>(config.rope.dim / 2);
  return {(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0};
}

GgufSpec qwen3_5_gguf(const ModelConfig& config) {
  GgufSpec spec =
      hybrid_gguf(config, config.expert_size > 0 ? "qwen35moe" : "qwen35", Hybrid::kQwen35);
  spec.keys.emplace_back("rope.dimension_sections", mrope_sections(config));
  return spec;
}

Family wrapped_qwen(const std::string& model_type, FamilyReader read) {
  const std::string text_type = model_type + "_text";
  return {.model_types = {text_type},
          .read = std::move(read),
          .gguf = qwen3_5_gguf,
          .serving = hybrid_serving(),
          .wrapper = Wrapper{model_type, text_type, "model.language_model."}};
}

}  // namespace

Family qwen3_5_family() { return wrapped_qwen("qwen3_5", read_qwen3_5); }
Family qwen3_5_moe_family() { return wrapped_qwen("qwen3_5_moe", read_qwen3_5_moe); }

}  // namespace switchyard::models
