#include "models/families/shared/gemma.h"

#include <ATen/ATen.h>

#include "models/hf/wrapper.h"

namespace switchyard::models {

ModelConfig read_gemma(ConfigReader& file, const char* architecture, int64_t vocab_size,
                       int64_t num_layers, int64_t window, int64_t pattern) {
  // transformers would take a missing one for 0, and its wrappers need one.
  if (!file.has("pad_token_id"))
    file.write("pad_token_id", file.has(kOuterConfig) ? nlohmann::json(0) : nlohmann::json());
  ModelConfig config = read_decoder(file, {.architecture = architecture,
                                           .hidden_act = "gelu_pytorch_tanh",
                                           .vocab_size = vocab_size,
                                           .hidden_size = 2304,
                                           .num_layers = num_layers,
                                           .num_heads = 8,
                                           .num_kv_heads = 4,
                                           .max_positions = 131072,
                                           .tie_embeddings = true,
                                           .activation_key = "hidden_activation"});
  config.embedding_scale = std::sqrt(config.hidden_size);
  config.logit_cap = file.optional_real("final_logit_softcapping").value_or(0);
  config.head_dim = config.value_dim = file.size("head_dim", 256, 1 << 12);
  config.attention = {.qk_norm = AttentionConfig::Norm::kEachHead,
                      .has_biases = file.flag("attention_bias", false)};
  file.only_if_given("attn_logit_softcapping", nullptr);
  read_layer_types(file, config, file.size("sliding_window", window, INT32_MAX),
                   [&](int64_t layer) { return (layer + 1) % pattern != 0; });

  config.dense_size = file.size("intermediate_size", 9216, 1 << 18);
  config.activation = [](const at::Tensor& gate, const at::Tensor& up) {
    return at::gelu(gate, "tanh") * up;
  };
  config.activation_is_pure = true;
  for (LayerConfig& layer : config.layers) {
    layer.norms = {.mixer_output = "post_attention_layernorm",
                   .mlp_input = "pre_feedforward_layernorm",
                   .mlp_output = "post_feedforward_layernorm"};
  }
  return config;
}

RopeConfig read_rope_of_layers(nlohmann::json& all, const char* layer_type, int64_t head_dim,
                               double theta) {
  require(head_dim % 2 == 0, "a head_dim of {} must be even, since RoPE turns pairs", head_dim);
  require(
      all.is_null() || (all.is_object() && std::ranges::all_of(all, &nlohmann::json::is_object)),
      "rope_parameters must have a section for full_attention and one for sliding_attention");
  const std::string key = fmt::format("rope_parameters.{}.", layer_type);
  nlohmann::json& values = all[layer_type];
  if (!values.contains("rope_type"))
    values["rope_type"] =
        values.is_null() ? "default" : values.value("type", nlohmann::json("default"));
  ConfigReader section(values, key);
  section.also_spelt("rope_type", "type");
  const nlohmann::json type = section.peek("rope_type");
  require(type == "default" || type == "linear" || type == "proportional",
          "{}rope_type = {} is not supported; only default, linear and proportional are", key,
          type.dump());
  RopeConfig rope{.dim = head_dim, .theta = section.positive("rope_theta", theta)};
  if (type == "linear" || (type == "proportional" && section.has("factor"))) {
    rope.scaling = RopeConfig::Scaling::kLinear;
    rope.factor = section.positive("factor", 1);
  }
  if (type == "proportional") {
    const double share = section.positive("partial_rotary_factor", 1);
    require(share <= 1, "{}partial_rotary_factor must not exceed 1", key);
    rope.unrotated_pairs =
        head_dim / 2 - static_cast<int64_t>(share * static_cast<double>(head_dim) / 2);
  } else {
    section.only_if_given("partial_rotary_factor", 1);
  }
  return rope;
}

GgufSpec gemma_gguf(const ModelConfig& config, std::string architecture) {
  const RopeConfig local = config.window_rope.value_or(RopeConfig());
  GgufSpec spec{.architecture = std::move(architecture),
                .graph = {.windows = true,
                          .multipliers = true,
                          .own_mixer = true,
                          .own_router = true,
                          .own_norm = true,
                          .own_activation = true},
                .limits = {{local.factor == 1 && local.unrotated_pairs == 0,
                            "with the rope_type default in the layers that have a window"}},
                .keys = {{"attention.sliding_window", gguf_count(config.json.at("sliding_window"))},
                         {"rope.freq_base_swa", gguf_real(local.theta)},
                         {"final_logit_softcapping", gguf_real(config.logit_cap)}}};
  for (const auto& [ours, role] : {std::pair("post_attention_layernorm", "post_attention_norm"),
                                   std::pair("pre_feedforward_layernorm", "ffn_norm"),
                                   std::pair("post_feedforward_layernorm", "post_ffw_norm")})
    spec.tensors[ours] = {config.centres_norms ? centred_norm(role) : GgufTensor{.role = role}};
  return spec;
}

}  // namespace switchyard::models
