// A model's description: Hugging Face's config.json, checked.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "models/file_layout.h"

namespace switchyard::models {

struct ModelConfig {
  int64_t vocab_size;
  int64_t hidden_size;
  int64_t num_layers;
  int64_t num_heads;
  int64_t num_kv_heads;
  int64_t head_dim;
  int64_t num_experts;
  int64_t top_k;
  int64_t expert_size;
  int64_t max_positions;
  bool normalize_gates;
  bool tie_embeddings;
  double norm_eps;
  double rope_theta;
  double init_std;
  double aux_loss_coeff;
  std::optional<int64_t> pad_token;
  std::vector<int64_t> end_tokens;
  FileLayout file_layout;
  nlohmann::json json;  // All that came in, with the defaults that we used filled in.

  int64_t num_parameters() const;
  // Forward and backward, as torchtitan counts: attention in full, not its causal half.
  double flops_per_token(int64_t seq_len) const;
};

// Rejects a bad value, or a setting that we do not implement, by its key.
ModelConfig parse_model_config(nlohmann::json json);

// The keys that a job may set. A file may hold others, which are passed on untouched.
std::vector<std::string> model_config_keys();

// `overrides` on top of `base`, whichever spelling of a key each uses.
nlohmann::json merge_model_config(nlohmann::json base, const nlohmann::json& overrides);

}  // namespace switchyard::models
