// A tiny model of each family, with the features that set it apart switched on.
#pragma once

#include "tests/support.h"

namespace switchyard::test {

inline constexpr const char* kFamilies[] = {"qwen3_moe",  "deepseek_v3", "mixtral", "olmoe",
                                            "granitemoe", "gpt_oss",     "llama",   "qwen3"};

inline nlohmann::json tiny_family(const std::string& family) {
  static const nlohmann::json own = nlohmann::json::parse(R"({
    "qwen3_moe": {"head_dim": 16, "num_experts": 8, "num_experts_per_tok": 2,
                  "moe_intermediate_size": 32, "norm_topk_prob": true, "mlp_only_layers": [1]},
    "deepseek_v3": {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2,
                    "moe_intermediate_size": 32, "n_group": 2, "topk_group": 1,
                    "first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 32,
                    "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 8,
                    "rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 1,
                                     "original_max_position_embeddings": 8}},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5},
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 2, "clip_qkv": 1.5},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 2, "embedding_multiplier": 4,
                   "attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 2,
                   "tie_word_embeddings": true},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2,
                "sliding_window": 5},
    "llama": {"attention_bias": true, "mlp_bias": true,
              "rope_scaling": {"rope_type": "llama3", "factor": 4,
                               "original_max_position_embeddings": 8}},
    "qwen3": {"head_dim": 16, "use_sliding_window": true, "sliding_window": 5,
              "max_window_layers": 1}})");
  nlohmann::json config = {
      {"model_type", family},     {"vocab_size", 300},        {"hidden_size", 32},
      {"intermediate_size", 64},  {"num_hidden_layers", 2},   {"num_attention_heads", 4},
      {"num_key_value_heads", 2}, {"initializer_range", 0.1}, {"max_position_embeddings", 32}};
  config.update(own.at(family));
  return config;
}

// The flag that turns tiny_job()'s model into that one.
inline std::string family_flag(const std::string& family,
                               const nlohmann::json& changes = nlohmann::json::object()) {
  nlohmann::json config = tiny_config();
  for (nlohmann::json& value : config) value = nullptr;
  config.update(tiny_family(family));
  config.update(changes);
  return "--model.config=" + config.dump();
}

}  // namespace switchyard::test
