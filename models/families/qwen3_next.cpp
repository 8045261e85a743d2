// Qwen3-Next: gated delta networks between layers of gated attention, and a gated shared expert.
#include "models/families/shared/qwen.h"

namespace switchyard::models {
namespace {

ModelConfig read_qwen3_next(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "Qwen3NextForCausalLM",
                                           .vocab_size = 151936,
                                           .hidden_size = 2048,
                                           .num_layers = 48,
                                           .num_heads = 16,
                                           .num_kv_heads = 2,
                                           .max_positions = 32768});
  read_hybrid_mixers(file, config, Hybrid::kQwen3Next);
  read_qwen_experts(file, config, /*count=*/512, /*top_k=*/10, /*size=*/512);
  config.router.normalizes = file.flag("norm_topk_prob", true);
  read_gated_shared_expert(file, config, 512);
  read_dense_layers(file, config, 5632);
  return config;
}

GgufSpec qwen3_next_gguf(const ModelConfig& config) {
  return hybrid_gguf(config, "qwen3next", Hybrid::kQwen3Next);
}

}  // namespace

Family qwen3_next_family() {
  return {.model_types = {"qwen3_next"},
          .read = read_qwen3_next,
          .gguf = qwen3_next_gguf,
          .serving = hybrid_serving()};
}

}  // namespace switchyard::models
