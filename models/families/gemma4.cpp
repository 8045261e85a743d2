// Gemma 4: Gemma 3's layers with wider heads where there is no window, and with experts beside the
// dense MLP.
#include "models/attention.h"
#include "models/families/shared/gemma.h"
#include "models/router.h"

namespace switchyard::models {
namespace {

// A softmax router with a norm before it, and a learnt factor for each expert's gates.
class GemmaRouter final : public Router, public nn::BuiltIn {
 public:
  explicit GemmaRouter(const ModelConfig& config)
      : Router(config),
        projection_(add_child<Linear>("proj", config.hidden_size, config.num_experts)),
        gain_(add_parameter("scale", unallocated({config.hidden_size})).start_at(1)),
        factors_(add_parameter("per_expert_scale", unallocated({config.num_experts})).start_at(1)),
        top_k_(add_attr("top_k", config.top_k)),
        eps_(add_attr("eps", config.norm_eps)) {}

 private:
  Routing route(const Tensor& x_TD, const Tensor& bias_E) const override {
    const Tensor logit_TE =
        projection_(rms_normed(x_TD, eps_) * (*gain_ / std::sqrt(gain_->size(0))));
    const Tensor probability_TE = logit_TE.softmax(1);
    const Tensor choice_TK = choose(probability_TE, bias_E, *top_k_);
    const Tensor total_T1 = probability_TE.gather(1, choice_TK).sum(1, true);
    return {.choice_TK = choice_TK,
            .gate_TK = (probability_TE * *factors_).gather(1, choice_TK) / total_T1,
            .logit_TE = logit_TE,
            .probability_TE = probability_TE};
  }

  Linear& projection_;
  nn::Parameter& gain_;
  nn::Parameter& factors_;
  nn::Attr<int64_t>& top_k_;
  nn::Attr<double>& eps_;
};

// transformers 5.27 saves the two keys of the layers without a window under each of those layers.
void take_per_layer_config(ConfigReader& file, const ModelConfig& config) {
  const nlohmann::json given = file.peek("per_layer_config");
  if (given.is_null()) return;
  std::vector<nlohmann::json> by_layer(config.num_layers);
  for (const auto& [key, values] : given.items()) {
    const int64_t layer = std::strtol(key.c_str(), nullptr, 10);
    if (layer >= 0 && layer < config.num_layers) by_layer[layer] = values;
  }
  nlohmann::json global = by_layer.back();
  const auto move = [&](const char* key, const char* global_key, int64_t usual) {
    const nlohmann::json& value = member(global, key);
    if (file.peek(global_key).is_null())
      file.write(global_key, value.is_null() ? nlohmann::json(usual) : value);
    if (global.is_object()) global.erase(key);
  };
  move("head_dim", "global_head_dim", config.head_dim);
  move("num_key_value_heads", "num_global_key_value_heads", config.num_kv_heads);
  for (int64_t i = 0; i < config.num_layers; ++i) {
    require(global.empty() && (config.layers[i].window > 0 ? by_layer[i].empty()
                                                           : by_layer[i] == by_layer.back()),
            "per_layer_config may only give all layers of full_attention one head_dim and one "
            "num_key_value_heads");
  }
  file.erase("per_layer_config");
}

void read_gemma4_attention(ConfigReader& file, ModelConfig& config) {
  // The tokens of an image may see each other, but those of a text may not.
  if (file.peek("use_bidirectional_attention") != "vision")
    file.only_if_given("use_bidirectional_attention", nullptr);
  file.only("num_kv_shared_layers", 0);
  config.layers.back().window = 0;  // As in transformers, whatever layer_types says.
  std::vector<std::string> types;
  types.reserve(config.layers.size());
  for (const LayerConfig& layer : config.layers)
    types.emplace_back(layer.window > 0 ? "sliding_attention" : "full_attention");
  file.write("layer_types", types);
  take_per_layer_config(file, config);

  config.attention.scale = 1;
  config.attention.norms_values = true;
  const bool values_are_keys = file.flag("attention_k_eq_v", false);
  const int64_t head_dim = file.size("global_head_dim", 512, 1 << 12);
  const auto groups = file.optional_size("num_global_key_value_heads", std::nullopt);
  const int64_t kv_heads = values_are_keys && groups ? *groups : config.num_kv_heads;
  require(config.num_heads % kv_heads == 0,
          "num_global_key_value_heads = {} must divide num_attention_heads = {}", kv_heads,
          config.num_heads);
  nlohmann::json sections = file.peek("rope_parameters");
  if (sections.is_null())
    sections["full_attention"] = {{"rope_type", "proportional"}, {"partial_rotary_factor", 0.25}};
  config.rope = read_rope_of_layers(sections, "full_attention", head_dim, 1e6);
  config.window_rope = read_rope_of_layers(sections, "sliding_attention", config.head_dim, 1e4);
  file.write("rope_parameters", sections);

  const auto globally = [=](ModelConfig usual) {
    usual.head_dim = usual.value_dim = head_dim;
    usual.num_kv_heads = kv_heads;
    usual.attention.values_are_keys = values_are_keys;
    return usual;
  };
  MixerSpec global =
      attention_spec(globally(config), [=](const ModelConfig& usual, const auto&... rest) {
        return std::make_unique<GroupedQueryAttention>(globally(usual), rest...);
      });
  global.kind = "global";
  if (kv_heads != config.num_kv_heads) global.heads = {{"num_global_key_value_heads", kv_heads}};
  for (LayerConfig& layer : config.layers) {
    if (layer.window == 0) layer.mixer = global;
  }
}

// The dense MLP becomes the shared expert.
void read_gemma4_experts(ConfigReader& file, ModelConfig& config) {
  read_experts(file, config,
               {.count_key = "num_experts",
                .count = 128,
                .top_k = 8,
                .size_key = "moe_intermediate_size",
                .size = 704,
                .top_k_key = "top_k_experts"});
  config.shared_size = config.dense_size;
  config.make_router = [](const ModelConfig& of) { return std::make_unique<GemmaRouter>(of); };
  config.balance.aux_loss_coeff = 0.001;
  for (LayerConfig& layer : config.layers) {
    layer.norms.experts_input = "pre_feedforward_layernorm_2";
    layer.norms.experts_output = "post_feedforward_layernorm_2";
    layer.norms.shared_output = "post_feedforward_layernorm_1";
  }
  config.file_layout = {.stacked = true,
                        .renames = {{".mlp.gate.", ".router."},
                                    {".mlp.experts.", ".experts."},
                                    {".mlp.shared_experts.", ".mlp."}}};
}

ModelConfig read_gemma4(ConfigReader& file) {
  ModelConfig config = read_gemma(file, "Gemma4ForCausalLM", /*vocab_size=*/262144,
                                  /*num_layers=*/30, /*window=*/512, /*pattern=*/6);
  file.only("hidden_size_per_layer_input", 0);
  file.pass_on({"vocab_size_per_layer_input", "use_double_wide_mlp"});
  read_gemma4_attention(file, config);
  for (LayerConfig& layer : config.layers) layer.output_scale = "layer_scalar";
  if (file.flag("enable_moe_block", false)) read_gemma4_experts(file, config);
  file.pass_on({"top_k_experts"});
  return config;
}

GgufSpec gemma4_gguf(const ModelConfig& config) {
  constexpr float kNever = 1e30F;  // A divisor that keeps a pair of channels still.
  GgufSpec spec = gemma_gguf(config, "gemma4");
  const RopeConfig& rope = config.rope;
  spec.limits.push_back({config.num_layers >= 2, "with at least 2 layers"});
  spec.rope_divisors.assign(rope.dim / 2 - rope.unrotated_pairs, 1);
  spec.rope_divisors.resize(rope.dim / 2, kNever);
  std::vector<bool> has_window;
  std::vector<int32_t> kv_heads;
  for (const LayerConfig& layer : config.layers) {
    has_window.push_back(layer.window > 0);
    kv_heads.push_back(static_cast<int32_t>(layer.mixer.heads[0].second));
  }
  spec.mixer_keys = {{"attention.head_count_kv", kv_heads},
                     {"attention.key_length", gguf_count(rope.dim)},
                     {"attention.value_length", gguf_count(rope.dim)},
                     {"attention.key_length_swa", gguf_count(config.head_dim)},
                     {"attention.value_length_swa", gguf_count(config.head_dim)},
                     {"rope.dimension_count_swa", gguf_count(config.head_dim)},
                     {"attention.sliding_window_pattern", has_window},
                     {"attention.shared_kv_layers", gguf_count(0)},
                     {"embedding_length_per_layer_input", gguf_count(0)}};
  spec.tensors.insert(
      {{"layer_scalar", {{.role = "layer_output_scale"}}},
       {"pre_feedforward_layernorm_2", {{.role = "pre_ffw_norm_2"}}},
       {"post_feedforward_layernorm_1", {{.role = "post_ffw_norm_1"}}},
       {"post_feedforward_layernorm_2", {{.role = "post_ffw_norm_2"}}},
       {"mlp.gate.proj", {{.role = "ffn_gate_inp", .is_float32 = true}}},
       {"mlp.gate.scale", {{.role = "ffn_gate_inp.scale", .has_suffix = false}}},
       {"mlp.gate.per_expert_scale", {{.role = "ffn_down_exps.scale", .has_suffix = false}}},
       {"mlp.shared_experts.gate_proj", {{.role = "ffn_gate"}}},
       {"mlp.shared_experts.up_proj", {{.role = "ffn_up"}}},
       {"mlp.shared_experts.down_proj", {{.role = "ffn_down"}}}});
  return spec;
}

}  // namespace

Family gemma4_family() {
  return {.model_types = {"gemma4_text"},
          .read = read_gemma4,
          .gguf = gemma4_gguf,
          .serving = {.accepts_float_experts = false},
          .wrapper = Wrapper{"gemma4", "gemma4_text", "model.language_model."}};
}

}  // namespace switchyard::models
