// A model's description: Hugging Face's config.json, checked. A family fills it in, and the shared
// layers are built from it.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "models/hf/file_layout.h"
#include "models/layer_spec.h"

namespace at {
class Tensor;
}

namespace switchyard::models {

class Attention;
class LanguageModel;
class Router;

// Changes a model that has just been built, before its parameters have memory.
using ModelTransform = std::function<void(LanguageModel&)>;

// Scaling keeps the high frequencies, divides the low ones by `factor`, and blends those between.
struct RopeConfig {
  enum class Scaling : uint8_t { kNone, kLinear, kLlama3, kYarn };

  int64_t dim = 0;
  double theta = 0;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  // Where the blend starts to keep and where it keeps all: for Llama 3 in radians per position, and
  // for YaRN as the index of a frequency.
  double divided = 0;
  double kept = 0;
  double amplitude = 1;     // Of the sines and cosines.
  double softmax_gain = 1;  // The part of YaRN's temperature that DeepSeek puts on all channels.
  int64_t unrotated_pairs = 0;  // So many of the lowest frequencies are zero.
};

// For GroupedQueryAttention.
struct AttentionConfig {
  enum class Norm : uint8_t { kNone, kEachHead, kAllHeads };

  Norm qk_norm = Norm::kNone;
  bool has_biases = false;
  bool omits_output_bias = false;  // Then only queries, keys and values have those biases.
  bool has_sinks = false;
  bool is_gated = false;         // q_proj also gives each head a gate for its result.
  bool norms_values = false;     // Each head's, with no gain.
  bool values_are_keys = false;  // As k_proj gives them, so there is no v_proj.
  double latent_eps = 1e-6;      // Of latent attention's norms, whatever rms_norm_eps says.
  std::optional<double> scale;   // Of the scores, in place of 1 / sqrt(head_dim).
  std::optional<double> clip;    // The largest magnitude of a query, key or value.
};

// For TopKRouter.
struct RouterConfig {
  bool is_sigmoid = false;  // Else the scores are a softmax.
  bool has_bias = false;    // A trained one, on the logits.
  bool normalizes = false;  // A token's gates then sum to `scale`.
  double scale = 1;
  int64_t groups = 1;  // A token chooses among the experts of its best `groups_kept` groups.
  int64_t groups_kept = 1;
  int64_t judged_per_group = 2;  // A group is as good as the sum of so many of its best scores.
};

// How a family keeps its experts evenly loaded, unless a job says otherwise.
struct BalanceConfig {
  double aux_loss_coeff = 0;
  double bias_step = 0;
  bool stores_bias = false;  // Its files have a place for the expert bias.
};

// The layer for multi-token prediction that a family's files may have.
struct PredictionConfig {
  std::string count_key = "num_nextn_predict_layers";
  // Its tensors' names start with "mtp.", as Qwen's do. Otherwise it follows the last layer, with
  // copies of the embedding and the head, as DeepSeek's does.
  bool is_under_mtp = false;
  LayerConfig layer;
};

struct ModelConfig {
  std::string family;  // The model_type, or that of the family under a custom router.
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t num_layers = 0;
  std::vector<LayerConfig> layers;  // with_prediction_layer() adds one beyond num_layers.
  std::optional<PredictionConfig> prediction;
  int64_t max_positions = 0;
  bool tie_embeddings = false;
  double norm_eps = 0;
  bool centres_norms = false;  // The gain of an RMS norm is 1 plus its weight.
  double init_std = 0;
  double embedding_scale = 1;
  double residual_scale = 1;  // Of what attention and the MLP add.
  double logit_divisor = 1;
  double logit_cap = 0;  // See kernels::soft_capped().
  std::optional<int64_t> pad_token;
  std::vector<int64_t> end_tokens;

  int64_t num_heads = 0;
  int64_t num_kv_heads = 0;
  int64_t head_dim = 0;  // Of queries and keys.
  int64_t value_dim = 0;
  RopeConfig rope;                        // It turns the first `dim` channels of a head.
  std::optional<RopeConfig> window_rope;  // For layers with a window, if theirs is another.
  AttentionConfig attention;

  int64_t dense_size = 0;  // The MLP's width in a layer without experts.
  bool dense_has_biases = false;
  int64_t num_experts = 0;  // 0 if no layer has any.
  int64_t top_k = 0;
  int64_t expert_size = 0;
  int64_t shared_size = 0;    // The width of the experts that take every token, together.
  bool gates_shared = false;  // Each token weighs them by a sigmoid of its own.
  bool experts_have_biases = false;
  RouterConfig router;
  std::string custom_router;  // Its name, if there is one.
  BalanceConfig balance;

  // In place of GroupedQueryAttention, TopKRouter, silu(gate) * up and the RmsNorm of the hidden
  // size.
  std::function<std::unique_ptr<Attention>(const ModelConfig&, const LayerConfig&,
                                           const parallel::SequenceSplit&)>
      make_attention;
  std::function<std::unique_ptr<Router>(const ModelConfig&)> make_router;
  std::function<at::Tensor(const at::Tensor& gate, const at::Tensor& up)> activation;
  std::function<std::unique_ptr<TokenLayer>(const ModelConfig&)> make_norm;
  // A promise that `activation` reads nothing but its arguments, which spares compiled regions a
  // check on each call.
  bool activation_is_pure = false;
  std::vector<ModelTransform> transforms;  // build_model() applies them, for every command.

  FileLayout file_layout;
  nlohmann::json json;            // All that came in, with the defaults that we used filled in.
  std::vector<std::string> keys;  // Those that its family and its router know.

  bool has_prediction_layer() const { return std::ssize(layers) > num_layers; }
  // Whether the end of the model reads the embedding too.
  bool ends_with_embedding() const { return tie_embeddings || has_prediction_layer(); }
  // Those that need the keys that an earlier layer selected, in a sequence of this length.
  std::vector<int64_t> dependent_layers(int64_t seq_len) const;
  int64_t num_expert_layers() const;
  int64_t num_parameters() const;
  // Of a training step on whole sequences with nothing frozen, as FlopCounter counts.
  double flops_per_token(int64_t seq_len) const;
};

// Rejects a bad value, or a setting that we do not implement, by its key.
ModelConfig parse_model_config(nlohmann::json json);

// The keys that a job may set for some family. A file may hold others, which are passed on
// untouched.
std::vector<std::string> model_config_keys();
// Rejects those of a job's keys that mean nothing to this family.
void require_own_keys(const ModelConfig& config, const nlohmann::json& overrides);

// `overrides` on top of `base`, whichever spelling of a key each uses.
nlohmann::json merge_model_config(nlohmann::json base, const nlohmann::json& overrides);

}  // namespace switchyard::models
