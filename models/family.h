// A family is a function that reads a config.json into a ModelConfig. Those that Switchyard ships
// are in families/, and a program may register more before it reads a job.
#pragma once

#include "base/error.h"
#include "models/config.h"
#include "models/config_reader.h"

namespace switchyard::models {

using FamilyReader = std::function<ModelConfig(ConfigReader&)>;
void register_family(const std::string& model_type, FamilyReader read);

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
};

struct HeadDefaults {
  int64_t head_dim = 0;  // 0: hidden_size / num_attention_heads.
  double rope_theta = 10000;
  nlohmann::json rope_scaling;
};

struct ExpertDefaults {
  const char* count_key;  // The family's own spelling of the number of experts.
  int64_t count;
  int64_t top_k;
  const char* size_key = "intermediate_size";
  int64_t size;
};

// The keys that all families have. The layers start dense and without windows.
ModelConfig read_decoder(ConfigReader& file, const DecoderDefaults& defaults);
// head_dim, and RoPE over all of it.
void read_heads(ConfigReader& file, ModelConfig& config, const HeadDefaults& defaults = {});
// RoPE over `dim` channels, as transformers 4 or 5 describes it.
void read_rope(ConfigReader& file, ModelConfig& config, int64_t dim, const HeadDefaults& defaults);
// Gives every layer experts.
void read_experts(ConfigReader& file, ModelConfig& config, const ExpertDefaults& defaults);
// Gives `window` to the layers that layer_types names, or without that key to those that `slide`.
void read_layer_types(ConfigReader& file, ModelConfig& config, std::optional<int64_t> window,
                      const std::function<bool(int64_t layer)>& slide);

// The spellings of the number of experts.
inline constexpr const char* kExpertCountKeys[] = {"num_experts", "num_local_experts",
                                                   "n_routed_experts"};

ModelConfig read_deepseek_v3(ConfigReader& file);
ModelConfig read_gpt_oss(ConfigReader& file);
ModelConfig read_granitemoe(ConfigReader& file);
ModelConfig read_llama(ConfigReader& file);
ModelConfig read_mixtral(ConfigReader& file);
ModelConfig read_olmoe(ConfigReader& file);
ModelConfig read_qwen3(ConfigReader& file);
ModelConfig read_qwen3_moe(ConfigReader& file);

}  // namespace switchyard::models
