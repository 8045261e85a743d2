// A tiny model of each family, with the features that set it apart switched on.
#pragma once

#include "tests/support.h"

namespace switchyard::test {

// Between them, these have every kind of layer.
inline constexpr const char* kUnlikeFamilies[] = {
    "qwen3_moe", "deepseek_v3", "mixtral",          "olmoe",       "granitemoe", "gpt_oss", "llama",
    "qwen3",     "qwen3_next",  "qwen3_5_moe_text", "glm_moe_dsa", "gemma4_text"};

inline const std::vector<std::string> kFamilies = [] {
  std::vector<std::string> all(std::begin(kUnlikeFamilies), std::end(kUnlikeFamilies));
  all.insert(all.end(),
             {"mistral", "qwen2", "qwen2_moe", "qwen3_5_text", "deepseek_v2", "deepseek_v32",
              "kimi_k2", "glm4_moe", "glm4_moe_lite", "minimax_m2", "gemma3_text"});
  return all;
}();

inline nlohmann::json tiny_family(const std::string& family) {
  // A name that starts with + is that of keys which several families have.
  static const nlohmann::json own = nlohmann::json::parse(R"({
    "+experts": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "+routed": {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                "first_k_dense_replace": 1},
    "+latent": {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32,
                "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 8},
    "+indexer": {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 5},
    "+hybrid": {"head_dim": 16, "full_attention_interval": 2, "linear_num_key_heads": 2,
                "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "+shared": {"shared_expert_intermediate_size": 32},
    "+gemma": {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 2},
    "qwen3_moe": {"+experts": true, "head_dim": 16, "norm_topk_prob": true, "mlp_only_layers": [1]},
    "deepseek_v3": {"+routed": true, "+latent": true, "n_group": 2, "topk_group": 1,
                    "rope_scaling": {"type": "yarn", "factor": 4, "mscale": 1, "mscale_all_dim": 1,
                                     "original_max_position_embeddings": 8}},
    "mistral": {"sliding_window": 5},
    "qwen2": {},
    "qwen2_moe": {"+experts": true, "+shared": true},
    "qwen3_next": {"+experts": true, "+shared": true, "+hybrid": true},
    "qwen3_5_text": {"+hybrid": true},
    "qwen3_5_moe_text": {"+experts": true, "+shared": true, "+hybrid": true},
    "deepseek_v2": {"+routed": true, "+latent": true},
    "deepseek_v32": {"+routed": true, "+latent": true, "+indexer": true, "n_group": 2,
                     "topk_group": 1},
    "kimi_k2": {"+routed": true, "+latent": true, "n_group": 1, "topk_group": 1},
    "glm4_moe": {"+routed": true, "head_dim": 16, "attention_bias": true, "use_qk_norm": true},
    "glm4_moe_lite": {"+routed": true, "+latent": true},
    "glm_moe_dsa": {"+routed": true, "+latent": true, "+indexer": true, "num_hidden_layers": 3,
                    "index_topk_pattern": "FSF"},
    "minimax_m2": {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 4,
                   "num_experts_per_tok": 2},
    "gemma3_text": {"+gemma": true, "sliding_window_pattern": 2, "query_pre_attn_scalar": 8},
    "gemma4_text": {"+gemma": true, "global_head_dim": 16, "attention_k_eq_v": true,
                    "enable_moe_block": true, "num_experts": 8, "top_k_experts": 2,
                    "moe_intermediate_size": 32},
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
  for (const auto& [key, value] : own.at(family).items())
    config.update(key.starts_with('+') ? own.at(key) : nlohmann::json{{key, value}});
  if (family == "qwen3_5_moe_text") config.erase("intermediate_size");
  return config;
}

// The flag that turns tiny_job()'s model into that one.
inline std::string family_flag(const std::string& family,
                               const nlohmann::json& changes = nlohmann::json::object()) {
  nlohmann::json config = tiny_config();
  for (nlohmann::json& value : config) value = nullptr;
  config.update(tiny_family(family));
  config.update(changes);
  if (family == "qwen3_5_moe_text") config["intermediate_size"] = nullptr;
  return "--model.config=" + config.dump();
}

}  // namespace switchyard::test
