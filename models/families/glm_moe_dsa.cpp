// GLM-5 (arXiv:2602.15763): DeepSeek-V3.2's layers, some of which may share their selected keys.
#include "models/families/shared/deepseek.h"

namespace switchyard::models {
namespace {

std::vector<bool> read_shared_indexers(ConfigReader& file, const ModelConfig& config) {
  const nlohmann::json pattern = file.peek("index_topk_pattern");
  require(
      pattern.is_null() ||
          (pattern.is_string() && std::ssize(pattern.get<std::string>()) == config.num_layers &&
           pattern.get<std::string>().find_first_not_of("FS") == std::string::npos),
      "index_topk_pattern must have an F or an S for each of num_hidden_layers = {}, or be null",
      config.num_layers);
  const int64_t every = file.size("index_topk_freq", 1);
  const int64_t offset = file.count("index_skip_topk_offset", 2);
  const auto by_other_keys = [&](int64_t layer) {
    return pattern.is_null() ? std::max<int64_t>(layer - offset + 1, 0) % every != 0
                             : pattern.get<std::string>()[layer] == 'S';
  };
  std::vector<bool> is_shared =
      read_layer_list(file, config, "indexer_types", "full", "shared", by_other_keys);
  // transformers goes by the list, and vLLM by the other keys.
  std::string spelt;
  bool agree = true;
  for (int64_t i = 0; i < config.num_layers; ++i) {
    spelt += is_shared[i] ? 'S' : 'F';
    agree &= is_shared[i] == by_other_keys(i);
  }
  require(agree || (pattern.is_null() && every == 1),
          "indexer_types differs from what index_topk_pattern or index_topk_freq gives; set one of "
          "them to null");
  if (!agree) file.write("index_topk_pattern", spelt);
  require(!is_shared[0], "indexer_types: the first layer has no earlier one to share keys with");
  return is_shared;
}

ModelConfig read_glm_moe_dsa(ConfigReader& file) {
  ModelConfig config = read_decoder(file, {.architecture = "GlmMoeDsaForCausalLM",
                                           .vocab_size = 154880,
                                           .hidden_size = 6144,
                                           .num_layers = 78,
                                           .num_heads = 64,
                                           .max_positions = 202752,
                                           .norm_eps = 1e-5});
  read_latent_attention(
      file, config,
      {.query_rank = 2048, .plain_dim = 192, .value_dim = 256, .has_interleave_key = false},
      IndexerDefaults{
          .heads = 32, .is_interleaved = true, .is_shared = read_shared_indexers(file, config)});
  file.only("indexer_rope_interleave", true);  // vLLM's default is the other.
  read_shared_experts(file, config, {.dense_size = 12288, .has_layer_list = true});
  read_biased_router(file, config, {.groups = 1, .groups_kept = 1});
  read_prediction_layer(file, config);
  return config;
}

GgufSpec glm_moe_dsa_gguf(const ModelConfig& config) {
  GgufSpec spec = latent_gguf(config, "glm-dsa");
  std::vector<bool> has_indexer(config.num_layers);
  for (int64_t i = 0; i < config.num_layers; ++i)
    has_indexer[i] = !config.layers[i].mixer.selection.is_shared;
  spec.keys.emplace_back("attention.indexer.types", has_indexer);
  return spec;
}

}  // namespace

Family glm_moe_dsa_family() {
  return {.model_types = {"glm_moe_dsa"},
          .read = read_glm_moe_dsa,
          .gguf = glm_moe_dsa_gguf,
          .serving = latent_serving()};
}

}  // namespace switchyard::models
