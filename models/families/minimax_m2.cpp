// MiniMax-M2: a norm over all heads, partial RoPE, and a sigmoid router that a bias balances.
#include "models/family.h"

namespace switchyard::models {
namespace {

ModelConfig read_minimax_m2(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "MiniMaxM2ForCausalLM",
                                           .vocab_size = 200064,
                                           .hidden_size = 3072,
                                           .num_layers = 62,
                                           .num_heads = 48,
                                           .num_kv_heads = 8,
                                           .max_positions = 196608});
  const int64_t head_dim = file.size("head_dim", 128, 1 << 12);
  const std::optional<int64_t> turned = file.optional_size("rotary_dim", std::nullopt);
  read_heads(file, config,
             {.rope_theta = 5e6,
              .partial_rotary_factor =
                  static_cast<double>(turned.value_or(head_dim)) / static_cast<double>(head_dim)});
  require(turned.value_or(config.rope.dim) == config.rope.dim,
          "rotary_dim and partial_rotary_factor are one setting, but differ");
  file.write("rotary_dim", config.rope.dim);  // vLLM reads only this one.
  config.attention.qk_norm = AttentionConfig::Norm::kAllHeads;
  file.only_if_given("use_qk_norm", true);
  file.only_if_given("qk_norm_type", "per_layer");
  file.only_if_given("attention_bias", false);
  file.only_if_given("sliding_window", nullptr);
  file.only_if_given("attn_type_list", std::vector(config.num_layers, 1));

  read_experts(file, config,
               {.count_key = "num_local_experts", .count = 256, .top_k = 8, .size = 1536});
  config.router = {.is_sigmoid = true, .normalizes = true};
  file.only("scoring_func", "sigmoid");
  file.only("use_routing_bias", true);
  file.only("router_jitter_noise", 0.0);
  file.only_if_given("shared_intermediate_size", 0);
  config.balance = {.aux_loss_coeff = file.real("router_aux_loss_coef", 0.001),
                    .bias_step = 1e-3,
                    .stores_bias = true};

  config.file_layout = {.block = "block_sparse_moe",
                        .gate = "w1",
                        .up = "w3",
                        .down = "w2",
                        .renames = {{".gate.e_score_correction_bias", ".e_score_correction_bias"}}};
  return config;
}

GgufSpec minimax_m2_gguf(const ModelConfig& config) {
  return {.architecture = "minimax-m2",
          .graph = {.own_router = true},
          .needs_own_head = true,
          .keys = {{"expert_gating_func", gguf_gating(config.router)}}};
}

}  // namespace

Family minimax_m2_family() {
  return {.model_types = {"minimax_m2"},
          .read = read_minimax_m2,
          .gguf = minimax_m2_gguf,
          .serving = {.takes_renamed_experts = false}};
}

}  // namespace switchyard::models
