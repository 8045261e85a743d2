// DeepSeek-V2 (arXiv:2405.04434): latent attention, shared experts and a softmax router.
#include "models/families/shared/deepseek.h"

namespace switchyard::models {
namespace {

ModelConfig read_deepseek_v2(ConfigReader& file) {
  ModelConfig config =
      read_decoder(file, {.architecture = "DeepseekV2ForCausalLM", .vocab_size = 102400});
  read_latent_attention(file, config, {.has_interleave_key = false});
  read_shared_experts(
      file, config,
      {.count = 64, .top_k = 6, .size = 1407, .shared = 2, .dense_size = 11008, .dense_layers = 0});

  config.router = {.scale = file.positive("routed_scaling_factor", 1), .judged_per_group = 1};
  file.only("scoring_func", "softmax");
  file.only("norm_topk_prob", false);  // transformers would ignore it, and vLLM would not.
  const nlohmann::json method = file.peek("topk_method");
  if (method == "group_limited_greedy") {
    read_expert_groups(file, config, {.groups = 1, .groups_kept = 1});
  } else {
    require(method.is_null() || method == "greedy",
            "topk_method = {} is not supported; only greedy and group_limited_greedy are",
            method.dump());
    file.write("topk_method", "greedy");
    // vLLM goes by these whatever the method.
    file.only("topk_group", file.size("n_group", 1));
  }
  read_sequence_aux_loss(file, config);
  return config;
}

GgufSpec deepseek_v2_gguf(const ModelConfig& config) {
  GgufSpec spec = deepseek2_gguf(config);
  spec.limits.push_back({config.router.groups_kept == config.router.groups,
                         "with topk_method = greedy, since it judges a group by two experts"});
  return spec;
}

}  // namespace

Family deepseek_v2_family() {
  return {.model_types = {"deepseek_v2"},
          .read = read_deepseek_v2,
          .gguf = deepseek_v2_gguf,
          .serving = latent_serving()};
}

}  // namespace switchyard::models
