// A family is all that Switchyard knows of one model_type. Each that it ships is a file in
// families/, and a program may register more before it reads a job.
#pragma once

#include "base/error.h"
#include "models/config.h"
#include "models/config_reader.h"
#include "models/gguf_spec.h"

namespace switchyard::models {

using FamilyReader = std::function<ModelConfig(ConfigReader&)>;

// Linear layers of one module that servers load as one matrix, which must then have one scheme.
struct FusedLayers {
  std::string name;  // The server's.
  std::vector<std::string> parts;
};

// What servers need of a family's quantised folders.
struct Serving {
  std::vector<FusedLayers> fused;  // Besides qkv_proj and gate_up_proj.
  // The layers whose names contain one of these stay float unless they are asked for by name.
  std::vector<std::string> floats;
  // In the fp8 format, these layers stay float if their outputs end in a short block.
  std::vector<std::string> float_if_uneven;
  // Its experts are served rounded only in the mxfp4 format, which no other family has.
  bool is_published_in_mxfp4 = false;
  bool is_published_packed = false;  // So `quantize` takes such a folder for the float model.
  bool takes_renamed_experts =
      true;  // As gate_proj, up_proj and down_proj, whatever its files say.
  bool takes_rounded_head = true;
  bool splits_tower_weights = false;  // transformers does, as it loads the family's wrapper.
  // Whether a format that leaves its experts float is worth choosing by default.
  bool accepts_float_experts = true;
};

// A multimodal model with the family's language model inside. See models/hf/wrapper.h.
struct Wrapper {
  std::string model_type;
  std::string text_type;  // That of a text_config that names none.
  std::string body;       // See FileLayout.
};

// Only the first two are needed. What a family leaves unset is refused by name.
struct Family {
  std::vector<std::string> model_types;
  FamilyReader read;
  std::function<GgufSpec(const ModelConfig&)> gguf;
  Serving serving;
  // For model.upcycle: the config.json of the MoE family that is this dense one with so many
  // experts. A token's gates must sum to 1.
  std::function<nlohmann::json(const ModelConfig&, int64_t experts)> upcycle;
  // transformers expects a layer for multi-token prediction, unless config.json says otherwise.
  bool implies_prediction_layer = false;
  std::optional<Wrapper> wrapper;
};

void add_family(const Family& family);
// Adds one that has only a reader.
void register_family(const std::string& model_type, FamilyReader read);

const std::map<std::string, Family>& families();  // By model_type.
// An unknown name gives a family with nothing set.
const Family& family_named(const std::string& model_type);
// Names what a published model_type needs that no family here has.
void reject_if_known_to_be_unbuilt(const nlohmann::json& model_type);

// The model_type of a model with a custom router. No other loader knows it, so none can mistake
// that router for a stock one.
inline constexpr const char* kCustomModelType = "switchyard";

// For `router: NAME` in the config of any family with experts. `read` takes the router's own keys,
// and sets ModelConfig::make_router.
using RouterReader = std::function<void(ConfigReader&, ModelConfig&)>;
void register_router(const std::string& name, RouterReader read);

// What a file need not say. The shipped families' are transformers'.
struct DecoderDefaults {
  const char* architecture;         // transformers' class.
  const char* hidden_act = "silu";  // Another is for a family that sets ModelConfig::activation.
  int64_t vocab_size = 32000;
  int64_t hidden_size = 4096;
  int64_t num_layers = 32;
  int64_t num_heads = 32;
  int64_t num_kv_heads = 0;  // 0: one for each query head.
  int64_t max_positions = 2048;
  double norm_eps = 1e-6;
  bool tie_embeddings = false;
  const char* activation_key = "hidden_act";
};

struct HeadDefaults {
  int64_t head_dim = 0;  // 0: hidden_size / num_attention_heads.
  double rope_theta = 10000;
  nlohmann::json rope_scaling;
  std::optional<double> partial_rotary_factor;  // Unset, RoPE must turn the whole head.
  bool has_mrope = false;  // Multimodal RoPE, whose three positions are equal in a text.
};

struct ExpertDefaults {
  const char* count_key;  // The family's own spelling of the number of experts.
  int64_t count;
  int64_t top_k;
  const char* size_key = "intermediate_size";
  int64_t size;
  const char* top_k_key = "num_experts_per_tok";
};

// The keys that all families have. The layers start dense and without windows.
ModelConfig read_decoder(ConfigReader& file, const DecoderDefaults& defaults);
// head_dim, and RoPE.
void read_heads(ConfigReader& file, ModelConfig& config, const HeadDefaults& defaults = {});
// RoPE over `dim` channels, as transformers 4 or 5 describes it.
void read_rope(ConfigReader& file, ModelConfig& config, int64_t dim, const HeadDefaults& defaults);
// Gives every layer experts.
void read_experts(ConfigReader& file, ModelConfig& config, const ExpertDefaults& defaults);
// Gives `window` to the layers that layer_types names, or without that key to those that `slide`.
void read_layer_types(ConfigReader& file, ModelConfig& config, std::optional<int64_t> window,
                      const std::function<bool(int64_t layer)>& slide);

// Whether each layer is of the type `second`, by the list `key`, or without one by `otherwise`.
std::vector<bool> read_layer_list(ConfigReader& file, const ModelConfig& config, const char* key,
                                  const char* first, const char* second,
                                  const std::function<bool(int64_t layer)>& otherwise);

// The spellings of the number of experts.
inline constexpr const char* kExpertCountKeys[] = {"num_experts", "num_local_experts",
                                                   "n_routed_experts"};

}  // namespace switchyard::models
