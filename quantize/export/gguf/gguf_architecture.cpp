#include "quantize/export/gguf/gguf_architecture.h"

#include "base/error.h"
#include "base/log.h"
#include "models/attention.h"
#include "models/family.h"
#include "models/language_model.h"

namespace switchyard::quantize::gguf {
namespace {

using formats::GgufMetadata;
using models::gguf_count;
using models::gguf_real;
using models::GgufLimit;
using models::GgufSpec;
using models::ModelConfig;
using Scaling = models::RopeConfig::Scaling;
using nlohmann::json;

constexpr int64_t kMaxLayers = 512;
constexpr int64_t kMaxExperts = 1024;

bool yarn_has(const ModelConfig& config, const char* key, const json& usual) {
  const json value = config.json.at("rope_scaling").value(key, json());
  return value.is_null() || value == usual;
}

std::vector<GgufLimit> limits_on_settings(const ModelConfig& config,
                                          const models::GgufGraph& graph) {
  const bool has_windows = std::ranges::any_of(config.layers, [&](const auto& layer) {
    return layer.window > 0 && layer.window < config.max_positions;
  });
  const bool has_multipliers = config.embedding_scale != 1 || config.attention.scale ||
                               config.residual_scale != 1 || config.logit_divisor != 1 ||
                               config.logit_cap != 0;
  const bool has_usual_yarn =
      config.rope.scaling != Scaling::kYarn ||
      (yarn_has(config, "beta_fast", 32) && yarn_has(config, "beta_slow", 1));
  return {{config.num_layers <= kMaxLayers && config.num_experts <= kMaxExperts,
           fmt::format("with up to {} layers and {} experts", kMaxLayers, kMaxExperts)},
          {graph.attention_biases || !config.attention.has_biases, "with attention_bias = false"},
          {graph.attention_clip || !config.attention.clip, "without clip_qkv"},
          {graph.windows || !has_windows, "without a sliding_window below max_position_embeddings"},
          {graph.llama3_rope || config.rope.scaling != Scaling::kLlama3,
           "without the rope_type llama3"},
          {has_usual_yarn, "with YaRN's beta_fast = 32 and beta_slow = 1"},
          {graph.multipliers || !has_multipliers,
           "without multipliers on the embedding, attention, the residual or the logits"}};
}

std::vector<GgufLimit> limits_on_parts(const Layout& layout, const models::GgufGraph& graph) {
  const ModelConfig& config = layout.config;
  const models::AttentionConfig& attention = config.attention;
  const bool has_own_mixer =
      attention.is_gated || attention.norms_values || config.window_rope ||
      std::ranges::any_of(layout.shapes->blocks(), [](const auto* block) {
        return dynamic_cast<const models::GroupedQueryAttention*>(&block->mixer()) == nullptr;
      });
  const bool has_own_mlp = std::ranges::any_of(
      config.layers, [](const auto& layer) { return layer.make_mlp != nullptr; });
  const models::RouterConfig& router = config.router;
  const bool has_own_router = config.make_router || router.is_sigmoid || router.scale != 1 ||
                              router.groups_kept < router.groups;
  return {
      {graph.own_mixer || !has_own_mixer, "with grouped-query attention as every mixer"},
      {graph.own_mlp || !has_own_mlp, "with the usual gated MLP"},
      {graph.own_router || !has_own_router, "with a router that takes the top k of a softmax"},
      {graph.own_norm || (!config.make_norm && !config.centres_norms), "with the usual RMS norm"},
      {graph.own_activation || !config.activation, "with SwiGLU as its activation"},
      {graph.transforms || config.transforms.empty(), "without transforms of its layers"}};
}

// A key that is there already keeps its position.
void set_keys(GgufMetadata& all, const GgufMetadata& keys) {
  for (const auto& [key, value] : keys) {
    const auto found = std::ranges::find(all, key, &GgufMetadata::value_type::first);
    if (found == all.end()) {
      all.emplace_back(key, value);
    } else {
      found->second = value;
    }
  }
}

GgufMetadata size_keys(const ModelConfig& config) {
  return {{"vocab_size", gguf_count(config.vocab_size)},
          {"context_length", gguf_count(config.max_positions)},
          {"embedding_length", gguf_count(config.hidden_size)},
          {"block_count", gguf_count(config.num_layers)},
          {"feed_forward_length",
           gguf_count(config.dense_size > 0 ? config.dense_size : config.expert_size)},
          {"attention.layer_norm_rms_epsilon", gguf_real(config.norm_eps)},
          {"attention.head_count", gguf_count(config.num_heads)},
          {"attention.head_count_kv", gguf_count(config.num_kv_heads)},
          {"attention.key_length", gguf_count(config.head_dim)},
          {"attention.value_length", gguf_count(config.value_dim)}};
}

// llama.cpp applies YaRN's usual temperature by itself, and this key is whatever goes beyond it.
GgufMetadata usual_yarn_keys(const models::RopeConfig& rope) {
  const double beyond_usual = rope.amplitude / (1 + 0.1 * std::log(rope.factor));
  if (std::abs(beyond_usual - 1) < 1e-6) return {};
  return {{"rope.scaling.attn_factor", gguf_real(beyond_usual)}};
}

GgufMetadata rope_keys(const ModelConfig& config, const GgufSpec& spec) {
  const models::RopeConfig& rope = config.rope;
  GgufMetadata keys{{"rope.dimension_count", gguf_count(rope.dim)},
                    {"rope.freq_base", gguf_real(rope.theta)}};
  const bool is_yarn = rope.scaling == Scaling::kYarn;
  if (!is_yarn && rope.scaling != Scaling::kLinear) return keys;
  keys.emplace_back("rope.scaling.type", std::string(is_yarn ? "yarn" : "linear"));
  keys.emplace_back("rope.scaling.factor", gguf_real(rope.factor));
  if (!is_yarn) return keys;
  const json& length = config.json.at("rope_scaling").at("original_max_position_embeddings");
  keys.emplace_back("rope.scaling.original_context_length", gguf_count(length.get<int64_t>()));
  set_keys(keys, spec.yarn_keys.value_or(usual_yarn_keys(rope)));
  return keys;
}

GgufMetadata expert_keys(const ModelConfig& config) {
  if (config.expert_size == 0) return {};
  return {{"expert_count", gguf_count(config.num_experts)},
          {"expert_used_count", gguf_count(config.top_k)},
          {"expert_feed_forward_length", gguf_count(config.expert_size)}};
}

}  // namespace

GgufSpec spec_of(const ModelConfig& config) {
  const models::Family& family = models::family_named(config.family);
  if (!family.gguf) reject("llama.cpp does not have the model_type {}", config.family);
  return family.gguf(config);
}

void check_settings(const Layout& layout) {
  const ModelConfig& config = layout.config;
  const GgufSpec spec = spec_of(config);
  require(config.custom_router.empty(), "llama.cpp does not have router = {}",
          config.custom_router);
  for (const auto& limits :
       {limits_on_parts(layout, spec.graph), limits_on_settings(config, spec.graph), spec.limits}) {
    for (const GgufLimit& limit : limits)
      require(limit.holds, "llama.cpp runs {} only {}", config.family, limit.condition);
  }
}

void warn_of_settings(const ModelConfig& config) {
  if (const int64_t keys = config.layers[0].mixer.selection.count; keys > 0) {
    log::warn(
        "releases of llama.cpp without sparse attention see every key, which differs from the "
        "model beyond {} tokens",
        keys);
  }
  if (config.rope.scaling != Scaling::kYarn || yarn_has(config, "truncate", true)) return;
  log::warn(
      "llama.cpp ignores YaRN's truncate = false, so its middle frequencies differ a little from "
      "the model's, which shows more in a long context; the KL that is reported includes this");
}

models::RopeConfig rope_as_run(const ModelConfig& config) {
  models::RopeConfig rope = config.rope;
  if (rope.scaling == Scaling::kYarn && !yarn_has(config, "truncate", true)) {
    rope.kept = std::floor(rope.kept);
    rope.divided = std::ceil(rope.divided);
  }
  return rope;
}

GgufMetadata describe_model(const ModelConfig& config) {
  const GgufSpec spec = spec_of(config);
  GgufMetadata own;
  for (const GgufMetadata& keys : {size_keys(config), spec.mixer_keys, rope_keys(config, spec),
                                   expert_keys(config), spec.keys})
    set_keys(own, keys);
  GgufMetadata all;
  all.emplace_back("general.architecture", spec.architecture);
  for (const auto& [key, value] : own) all.emplace_back(spec.architecture + "." + key, value);
  return all;
}

at::Tensor rope_divisors(const ModelConfig& config) {
  const models::RopeConfig& rope = config.rope;
  if (const std::vector<float> own = spec_of(config).rope_divisors; !own.empty())
    return at::tensor(own);
  if (rope.scaling != Scaling::kLlama3) return {};
  const at::Tensor plain = at::pow(rope.theta, -at::arange(0, rope.dim, 2, at::kDouble) / rope.dim);
  const at::Tensor kept = ((plain - rope.divided) / (rope.kept - rope.divided)).clamp(0, 1);
  return (kept + (1 - kept) / rope.factor).reciprocal().to(at::kFloat);
}

}  // namespace switchyard::quantize::gguf
