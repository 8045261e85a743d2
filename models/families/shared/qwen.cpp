#include "models/families/shared/qwen.h"

#include "kernels/recurrent/causal_conv.h"
#include "models/layers/delta_net.h"

namespace switchyard::models {
namespace {

constexpr const char* kLinearAttention = "linear_attention";
constexpr const char* kFullAttention = "full_attention";

DeltaNetConfig read_delta_net(ConfigReader& file, Hybrid form) {
  const DeltaNetConfig net{.key_heads = file.size("linear_num_key_heads", 16, 1 << 12),
                           .value_heads = file.size("linear_num_value_heads", 32, 1 << 12),
                           .key_dim = file.size("linear_key_head_dim", 128, 1 << 10),
                           .value_dim = file.size("linear_value_head_dim", 128, 1 << 10),
                           .taps = file.size("linear_conv_kernel_dim", 4, kernels::kMostConvTaps),
                           .groups_projections = form == Hybrid::kQwen3Next};
  require(net.value_heads % net.key_heads == 0,
          "linear_num_key_heads = {} must divide linear_num_value_heads = {}", net.key_heads,
          net.value_heads);
  return net;
}

// The queries, keys and values of each key head's rows, or else its gates.
GgufTensor::Function ungrouped_rows(const DeltaNetConfig& net, bool takes_gates) {
  return [=](const Tensor& rows) {
    const int64_t values = net.all_values() / net.key_heads;
    const auto parts = rows.view({net.key_heads, -1})
                           .split_with_sizes({net.key_dim, net.key_dim, values, values}, 1);
    return takes_gates ? parts[3].flatten()
                       : at::cat({parts[0].flatten(), parts[1].flatten(), parts[2].flatten()});
  };
}

// In Qwen3.5's files for llama.cpp, consecutive value heads belong to different key heads.
GgufTensor::Function dealt_heads(const DeltaNetConfig& net, int64_t first_row) {
  return [=](const Tensor& rows) {
    const Tensor by_key =
        rows.slice(0, first_row).view({net.key_heads, net.value_heads / net.key_heads, -1});
    return at::cat({rows.slice(0, 0, first_row), by_key.transpose(0, 1).flatten()});
  };
}

void describe_delta_net(const DeltaNetConfig& net, GgufSpec& spec) {
  const GgufTensor::Function values = net.groups_projections ? nullptr : dealt_heads(net, 0);
  const GgufTensor::Function channels =
      net.groups_projections ? nullptr : dealt_heads(net, 2 * net.all_keys());
  GgufTensor output{.role = "ssm_out"};
  if (values && net.key_heads > 1 && net.value_heads > net.key_heads) {
    const Tensor order = values(at::arange(net.value_heads));
    output.column_runs.assign(order.data_ptr<int64_t>(), order.data_ptr<int64_t>() + order.numel());
  }
  spec.tensors.insert(
      {{"linear_attn.in_proj_qkvz",
        {{.role = "attn_qkv", .rows = ungrouped_rows(net, false)},
         {.role = "attn_gate", .rows = ungrouped_rows(net, true)}}},
       {"linear_attn.in_proj_ba", {{.role = "ssm_ba", .is_float32 = true}}},
       {"linear_attn.in_proj_qkv", {{.role = "attn_qkv", .rows = channels}}},
       {"linear_attn.in_proj_z", {{.role = "attn_gate", .rows = values}}},
       {"linear_attn.in_proj_b", {{.role = "ssm_beta", .rows = values, .is_float32 = true}}},
       {"linear_attn.in_proj_a", {{.role = "ssm_alpha", .rows = values, .is_float32 = true}}},
       {"linear_attn.conv1d",
        {{.role = "ssm_conv1d", .rows = channels, .sizes = {net.channels(), net.taps}}}},
       {"linear_attn.dt_bias", {{.role = "ssm_dt", .rows = values}}},
       {"linear_attn.A_log",
        {{.role = "ssm_a",
          .has_suffix = false,
          .rows = values,
          .to_file = [](const Tensor& log_rate) { return -log_rate.exp(); },
          .from_file = [](const Tensor& stored) { return (-stored).log(); }}}},
       {"linear_attn.norm", {{.role = "ssm_norm"}}},
       {"linear_attn.out_proj", {output}}});
  spec.keys.insert(spec.keys.end(), {{"ssm.conv_kernel", gguf_count(net.taps)},
                                     {"ssm.state_size", gguf_count(net.key_dim)},
                                     {"ssm.group_count", gguf_count(net.key_heads)},
                                     {"ssm.time_step_rank", gguf_count(net.value_heads)},
                                     {"ssm.inner_size", gguf_count(net.all_values())}});
  spec.limits.push_back(
      {net.key_dim == net.value_dim, "with linear_key_head_dim equal to linear_value_head_dim"});
}

}  // namespace

void read_qwen_windows(ConfigReader& file, ModelConfig& config,
                       const std::function<bool(int64_t, int64_t)>& slides) {
  std::optional<int64_t> window;
  if (file.flag("use_sliding_window", false)) window = file.optional_size("sliding_window", 4096);
  file.pass_on({"sliding_window"});
  const int64_t most = file.count("max_window_layers", 28);
  read_layer_types(file, config, window, [&](int64_t layer) { return slides(layer, most); });
}

void read_qwen_experts(ConfigReader& file, ModelConfig& config, int64_t count, int64_t top_k,
                       int64_t size) {
  read_experts(file, config,
               {.count_key = "num_experts",
                .count = count,
                .top_k = top_k,
                .size_key = "moe_intermediate_size",
                .size = size});
  config.balance.aux_loss_coeff = file.real("router_aux_loss_coef", 0.001);
}

void read_dense_layers(ConfigReader& file, ModelConfig& config, int64_t dense_size) {
  config.dense_size = file.size("intermediate_size", dense_size, 1 << 18);
  const int64_t step = file.size("decoder_sparse_step", 1);
  for (int64_t i = 0; i < config.num_layers; ++i)
    config.layers[i].has_experts = (i + 1) % step == 0;
  const auto dense = file.indices("mlp_only_layers", "num_hidden_layers", config.num_layers);
  file.write("mlp_only_layers", dense);
  for (const int64_t i : dense) config.layers[i].has_experts = false;
}

GgufLimit experts_in_every_layer(const ModelConfig& config) {
  return {config.num_expert_layers() == config.num_layers,
          "with decoder_sparse_step = 1 and no mlp_only_layers"};
}

void read_gated_shared_expert(ConfigReader& file, ModelConfig& config, int64_t size) {
  config.shared_size = file.size("shared_expert_intermediate_size", size, 1 << 18);
  config.gates_shared = true;
  config.file_layout.renames.push_back({".mlp.shared_experts.", ".mlp.shared_expert."});
}

void describe_gated_shared_expert(const ModelConfig& config, GgufSpec& spec) {
  spec.keys.emplace_back("expert_shared_feed_forward_length", gguf_count(config.shared_size));
  spec.tensors["mlp.shared_expert_gate"] = {
      {.role = "ffn_gate_inp_shexp", .sizes = {config.hidden_size}, .is_float32 = true}};
  spec.limits.push_back(experts_in_every_layer(config));
}

void read_hybrid_mixers(ConfigReader& file, ModelConfig& config, Hybrid form) {
  read_heads(
      file, config,
      {.head_dim = 256, .partial_rotary_factor = 0.25, .has_mrope = form == Hybrid::kQwen35});
  config.centres_norms = true;
  config.attention = {.qk_norm = AttentionConfig::Norm::kEachHead,
                      .has_biases = file.flag("attention_bias", false),
                      .is_gated = true};
  file.only_if_given("attn_output_gate", true);
  if (file.peek("output_gate_type") != "swish") file.only_if_given("output_gate_type", "silu");
  file.only_if_given("use_sliding_window", false);

  const MixerSpec linear = delta_net_spec(read_delta_net(file, form));
  const int64_t interval = file.size("full_attention_interval", 4);
  const std::vector<bool> is_linear =
      read_layer_list(file, config, "layer_types", kFullAttention, kLinearAttention,
                      [&](int64_t layer) { return (layer + 1) % interval != 0; });
  std::vector<std::string> types;  // vLLM's Qwen3-Next ignores the interval.
  for (int64_t i = 0; i < config.num_layers; ++i) {
    if (is_linear[i]) config.layers[i].mixer = linear;
    types.emplace_back(is_linear[i] ? kLinearAttention : kFullAttention);
  }
  file.write("layer_types", types);

  config.prediction = {.is_under_mtp = true};
  if (form == Hybrid::kQwen35) config.prediction->count_key = "mtp_num_hidden_layers";
  file.peek(config.prediction->count_key);
  file.only_if_given("mtp_use_dedicated_embeddings", false);
}

GgufSpec hybrid_gguf(const ModelConfig& config, std::string architecture, Hybrid form) {
  const auto is_attention = [](const LayerConfig& layer) { return layer.mixer.kind.empty(); };
  const int64_t interval =
      std::ranges::find_if(config.layers, is_attention) - config.layers.begin() + 1;
  bool is_regular = true;
  for (int64_t i = 0; i < config.num_layers; ++i)
    is_regular &= is_attention(config.layers[i]) == ((i + 1) % interval == 0);
  GgufSpec spec{
      .architecture = std::move(architecture),
      .graph = {.own_mixer = true, .own_norm = true},
      .limits = {{is_regular, "with layer_types that follow one full_attention_interval"}},
      .keys = {{"full_attention_interval", gguf_count(interval)}},
      .tensors = {{"post_attention_layernorm", {centred_norm("post_attention_norm")}}}};
  nlohmann::json keys = config.json;
  ConfigReader file(keys);
  describe_delta_net(read_delta_net(file, form), spec);
  if (config.expert_size == 0) return spec;
  describe_gated_shared_expert(config, spec);
  spec.limits.push_back({config.router.normalizes, "with norm_topk_prob = true"});
  return spec;
}

// The decays and betas are few, and every later position feels an error in one.
Serving hybrid_serving() {
  return {.fused = {{"in_proj_qkvz", {"in_proj_qkv", "in_proj_z"}},
                    {"in_proj_ba", {"in_proj_b", "in_proj_a"}}},
          .floats = {".in_proj_ba.", ".in_proj_b.", ".in_proj_a.", ".shared_expert_gate."}};
}

}  // namespace switchyard::models
