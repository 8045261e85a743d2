// Qwen3-MoE (Qwen3 Technical Report, arXiv:2505.09388). The defaults are transformers'.
#include "models/config_reader.h"

namespace switchyard::models {

ModelConfig read_qwen3_moe(ConfigReader& file) {
  ModelConfig config{};
  config.vocab_size = file.size("vocab_size", 151936);
  config.hidden_size = file.size("hidden_size", 2048, 1 << 16);
  config.num_layers = file.size("num_hidden_layers", 24, 1 << 10);
  config.tie_embeddings = file.flag("tie_word_embeddings", false);
  config.norm_eps = file.real("rms_norm_eps", 1e-6);
  config.init_std = file.real("initializer_range", 0.02);

  config.num_heads = file.size("num_attention_heads", 32, 1 << 12);
  config.num_kv_heads = file.size("num_key_value_heads", 4, 1 << 12);
  config.head_dim = file.size("head_dim", config.hidden_size / config.num_heads, 1 << 12);
  config.max_positions = file.size("max_position_embeddings", 32768, INT32_MAX);
  config.rope_theta = file.rope_theta(10000);

  file.also_spelt("num_experts", "num_local_experts");
  config.num_experts = file.size("num_experts", 128, 1 << 14);
  config.top_k = file.size("num_experts_per_tok", 8);
  config.expert_size = file.size("moe_intermediate_size", 768, 1 << 18);
  config.normalize_gates = file.flag("norm_topk_prob", false);
  config.aux_loss_coeff = file.real("router_aux_loss_coef", 0.001);

  file.only("architectures", nlohmann::json::array({"Qwen3MoeForCausalLM"}));
  file.only("hidden_act", "silu");
  file.only("attention_bias", false);
  file.only("attention_dropout", 0.0);
  file.only("use_sliding_window", false);
  file.only("decoder_sparse_step", 1);
  file.only("mlp_only_layers", nlohmann::json::array());
  file.pass_on(
      {"intermediate_size", "sliding_window", "max_window_layers", "output_router_logits"});
  return config;
}

}  // namespace switchyard::models
