#include "models/families/shared/deepseek.h"

#include "models/layers/latent_attention.h"

namespace switchyard::models {
namespace {

MixerSpec latent_spec(const ModelConfig& config, const LatentConfig& latent) {
  return attention_spec(config, [latent](const auto&... arguments) {
    return std::make_unique<LatentAttention>(latent, arguments...);
  });
}

void read_indexer(ConfigReader& file, ModelConfig& config, LatentConfig latent,
                  const IndexerDefaults& defaults) {
  require(latent.query_rank.has_value(), "sparse attention needs a q_lora_rank");
  const IndexerConfig indexer{.heads = file.size("index_n_heads", defaults.heads, 1 << 12),
                              .head_dim = file.size("index_head_dim", 128, 1 << 12),
                              .top_k = file.size("index_topk", 2048),
                              .is_interleaved = defaults.is_interleaved};
  require(indexer.head_dim >= config.rope.dim,
          "index_head_dim = {} must be at least qk_rope_head_dim = {}", indexer.head_dim,
          config.rope.dim);
  file.only_if_given("indexer_rope_interleave", defaults.is_interleaved);
  // These are two names of one thing.
  read_layer_list(file, config, "layer_types", "indexed_attention", "deepseek_sparse_attention",
                  [](int64_t /*layer*/) { return false; });
  for (int64_t i = 0; i < config.num_layers; ++i) {
    const bool is_shared = !defaults.is_shared.empty() && defaults.is_shared[i];
    latent.indexer = is_shared ? std::nullopt : std::optional(indexer);
    MixerSpec& mixer = config.layers[i].mixer = latent_spec(config, latent);
    mixer.selection = {indexer.top_k, is_shared};
    if (is_shared) mixer.kind = "shared_keys";
  }
}

// 0 for a projection that has no latent.
int64_t latent_rank(const ModelConfig& config, const char* key) {
  const nlohmann::json& value = member(config.json, key);
  return value.is_null() ? 0 : value.get<int64_t>();
}

// In llama.cpp all heads attend to the latent, as to one wide key and value.
void describe_latent_attention(const ModelConfig& config, GgufSpec& spec) {
  const int64_t kv_rank = latent_rank(config, "kv_lora_rank");
  const int64_t rope_dim = config.rope.dim;
  spec.mixer_keys = {{"attention.head_count_kv", gguf_count(1)},
                     {"attention.key_length", gguf_count(kv_rank + rope_dim)},
                     {"attention.value_length", gguf_count(kv_rank)},
                     {"attention.key_length_mla", gguf_count(config.head_dim)},
                     {"attention.value_length_mla", gguf_count(config.value_dim)},
                     {"attention.q_lora_rank", gguf_count(latent_rank(config, "q_lora_rank"))},
                     {"attention.kv_lora_rank", gguf_count(kv_rank)}};

  spec.pairs_neighbours = member(config.json, "rope_interleave") == false;
  const auto rope_rows = [&](int64_t width) {
    return spec.pairs_neighbours ? paired_rows(width, rope_dim) : nullptr;
  };
  const int64_t plain_dim = config.head_dim - rope_dim;
  const int64_t both_dim = plain_dim + config.value_dim;
  // It applies the keys' half of kv_b_proj to the queries, and so wants that transposed.
  const GgufTensor keys{.role = "attn_k_b",
                        .rows = rows_of_heads(both_dim, 0, plain_dim),
                        .sizes = {config.num_heads, kv_rank, plain_dim},
                        .is_transposed = true};
  const GgufTensor values{.role = "attn_v_b",
                          .rows = rows_of_heads(both_dim, plain_dim, config.value_dim),
                          .sizes = {config.num_heads, config.value_dim, kv_rank}};
  spec.tensors = {
      {"self_attn.q_a_proj", {{.role = "attn_q_a"}}},
      {"self_attn.q_a_layernorm", {{.role = "attn_q_a_norm"}}},
      {"self_attn.q_b_proj", {{.role = "attn_q_b", .rows = rope_rows(config.head_dim)}}},
      {"self_attn.kv_a_proj_with_mqa",
       {{.role = "attn_kv_a_mqa", .rows = rope_rows(kv_rank + rope_dim)}}},
      {"self_attn.kv_a_layernorm", {{.role = "attn_kv_a_norm"}}},
      {"self_attn.kv_b_proj", {keys, values}}};
}

void describe_indexer(const ModelConfig& config, GgufSpec& spec) {
  const auto count = [&](const char* key) { return gguf_count(config.json.at(key)); };
  spec.keys.insert(spec.keys.end(), {{"attention.indexer.head_count", count("index_n_heads")},
                                     {"attention.indexer.key_length", count("index_head_dim")},
                                     {"attention.indexer.top_k", count("index_topk")}});
  spec.tensors.insert(
      {{"self_attn.indexer.wq_b", {{.role = "indexer.attn_q_b"}}},
       {"self_attn.indexer.wk", {{.role = "indexer.attn_k"}}},
       {"self_attn.indexer.k_norm", {{.role = "indexer.k_norm"}}},
       {"self_attn.indexer.weights_proj", {{.role = "indexer.proj", .is_float32 = true}}}});
}

}  // namespace

void read_latent_attention(ConfigReader& file, ModelConfig& config, const LatentDefaults& defaults,
                           const std::optional<IndexerDefaults>& indexer) {
  require(config.num_kv_heads == config.num_heads,
          "num_key_value_heads = {} must equal num_attention_heads = {} in latent attention",
          config.num_kv_heads, config.num_heads);
  const int64_t rope_dim = file.size("qk_rope_head_dim", 64, 1 << 12);
  require(rope_dim % 2 == 0, "qk_rope_head_dim = {} must be even", rope_dim);
  config.head_dim = file.size("qk_nope_head_dim", defaults.plain_dim, 1 << 12) + rope_dim;
  config.value_dim = file.size("v_head_dim", defaults.value_dim, 1 << 12);
  read_rope(file, config, rope_dim, {});
  config.attention.has_biases = file.flag("attention_bias", false);
  // transformers derives these two, saves them, and then believes the file.
  if (file.has("head_dim")) file.write("head_dim", rope_dim);
  if (file.has("qk_head_dim")) file.write("qk_head_dim", config.head_dim);

  if (!defaults.has_interleave_key) file.only_if_given("rope_interleave", true);
  const LatentConfig latent{
      .query_rank = file.optional_size("q_lora_rank", defaults.query_rank),
      .kv_rank = file.size("kv_lora_rank", 512, 1 << 16),
      .is_interleaved = !defaults.has_interleave_key || file.flag("rope_interleave", true)};
  if (indexer) return read_indexer(file, config, latent, *indexer);
  for (LayerConfig& layer : config.layers) layer.mixer = latent_spec(config, latent);
}

void read_shared_experts(ConfigReader& file, ModelConfig& config,
                         const SharedExpertDefaults& defaults) {
  read_experts(file, config,
               {.count_key = "n_routed_experts",
                .count = defaults.count,
                .top_k = defaults.top_k,
                .size_key = "moe_intermediate_size",
                .size = defaults.size});
  config.shared_size = file.size("n_shared_experts", defaults.shared, 1 << 8) * config.expert_size;
  config.dense_size = file.size("intermediate_size", defaults.dense_size, 1 << 18);
  const int64_t dense_layers = file.count("first_k_dense_replace", defaults.dense_layers);
  for (int64_t i = 0; i < config.num_layers; ++i) config.layers[i].has_experts = i >= dense_layers;
  file.only("moe_layer_freq", 1);
  file.only_if_given("mlp_bias", false);
  file.pass_on({"pretraining_tp", "ep_size"});
  if (!defaults.has_layer_list) return;

  // transformers goes by the list and vLLM by the count, so the two must say the same.
  const std::vector<bool> is_sparse =
      read_layer_list(file, config, "mlp_layer_types", "dense", "sparse",
                      [&](int64_t layer) { return config.layers[layer].has_experts; });
  std::vector<std::string> types;
  for (int64_t i = 0; i < config.num_layers; ++i) {
    require(
        is_sparse[i] == config.layers[i].has_experts,
        "mlp_layer_types must have first_k_dense_replace = {} dense layers and then only sparse "
        "ones, or be null",
        dense_layers);
    types.emplace_back(is_sparse[i] ? "sparse" : "dense");
  }
  file.write("mlp_layer_types", types);
}

void read_expert_groups(ConfigReader& file, ModelConfig& config,
                        const GroupedRouterDefaults& defaults) {
  RouterConfig& router = config.router;
  router.groups = file.size("n_group", defaults.groups);
  router.groups_kept = file.size("topk_group", defaults.groups_kept);
  const int64_t each = config.num_experts / router.groups;
  require(config.num_experts % router.groups == 0 && each >= 2,
          "n_group = {} must split n_routed_experts = {} into equal groups of at least 2",
          router.groups, config.num_experts);
  require(router.groups_kept <= router.groups, "topk_group = {} exceeds n_group = {}",
          router.groups_kept, router.groups);
  require(config.top_k <= router.groups_kept * each,
          "num_experts_per_tok = {} exceeds the {} experts of topk_group = {} groups", config.top_k,
          router.groups_kept * each, router.groups_kept);
}

// The paper's loss is a sum over layers, of 1 each when balanced; ours is a mean, of top-k each.
void read_sequence_aux_loss(ConfigReader& file, ModelConfig& config) {
  const double alpha = file.optional_real("aux_loss_alpha").value_or(0);
  file.only_if_given("seq_aux", true);
  config.balance.aux_loss_coeff =
      alpha * static_cast<double>(config.num_expert_layers()) / static_cast<double>(config.top_k);
}

void read_biased_router(ConfigReader& file, ModelConfig& config,
                        const GroupedRouterDefaults& defaults) {
  config.router = {.is_sigmoid = true,
                   .normalizes = file.flag("norm_topk_prob", true),
                   .scale = file.positive("routed_scaling_factor", defaults.scale)};
  read_expert_groups(file, config, defaults);
  // Without these two in the file, vLLM would take a softmax, and no expert bias.
  file.only("scoring_func", "sigmoid");
  file.only("topk_method", "noaux_tc");
  config.balance = {.bias_step = 1e-3, .stores_bias = true};
  read_sequence_aux_loss(file, config);
}

void read_prediction_layer(ConfigReader& file, ModelConfig& config) {
  config.prediction = {.layer = config.layers[0]};
  file.pass_on({"num_nextn_predict_layers"});
}

void describe_shared_experts(const ModelConfig& config, GgufSpec& spec) {
  const RouterConfig& router = config.router;
  spec.keys = {
      {"leading_dense_block_count", gguf_count(config.num_layers - config.num_expert_layers())},
      {"expert_shared_count", gguf_count(config.shared_size / config.expert_size)},
      {"expert_gating_func", gguf_gating(router)},
      {"expert_weights_scale", gguf_real(router.scale)},
      {"expert_weights_norm", router.normalizes}};
  if (config.num_experts == 0 || router.groups_kept == router.groups) return;
  spec.keys.emplace_back("expert_group_count", gguf_count(router.groups));
  spec.keys.emplace_back("expert_group_used_count", gguf_count(router.groups_kept));
}

GgufSpec latent_gguf(const ModelConfig& config, std::string architecture) {
  const RopeConfig& rope = config.rope;
  GgufSpec spec{
      .architecture = std::move(architecture),
      .graph = {.own_mixer = true, .own_router = true},
      .limits =
          {{rope.scaling != RopeConfig::Scaling::kLinear, "without the rope_type linear"},
           {std::abs(rope.amplitude - 1) < 1e-6 && (rope.factor == 1 || rope.softmax_gain > 1),
            "with YaRN's mscale and mscale_all_dim given and equal, and no attention_factor"}},
      .yarn_keys = formats::GgufMetadata()};
  if (rope.softmax_gain > 1) {
    spec.yarn_keys->emplace_back(
        "rope.scaling.yarn_log_multiplier",
        gguf_real((std::sqrt(rope.softmax_gain) - 1) / std::log(rope.factor)));
  }
  describe_latent_attention(config, spec);
  describe_shared_experts(config, spec);
  if (config.layers[0].mixer.selection.count > 0) describe_indexer(config, spec);
  return spec;
}

GgufSpec deepseek2_gguf(const ModelConfig& config) {
  GgufSpec spec = latent_gguf(config, "deepseek2");
  // By these sizes llama.cpp knows some published models that have no q_lora_rank.
  const bool is_lite = config.num_layers == 26 || config.num_layers == 27 ||
                       (config.num_layers == 48 && config.vocab_size == 128256);
  spec.limits.push_back(
      {!is_lite || latent_rank(config, "q_lora_rank") == 0,
       fmt::format("without a q_lora_rank at num_hidden_layers = {}", config.num_layers)});
  return spec;
}

Serving latent_serving() {
  return {.fused = {{"fused_qkv_a_proj", {"q_a_proj", "kv_a_proj_with_mqa"}},
                    {"wk_weights_proj", {"wk", "weights_proj"}}},
          .floats = {".indexer."},
          // It has 576 outputs in the published models.
          .float_if_uneven = {"kv_a_proj_with_mqa"}};
}

}  // namespace switchyard::models
