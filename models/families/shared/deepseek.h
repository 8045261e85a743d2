// What DeepSeek's families share, and those that follow them.
#pragma once

#include "models/family.h"

namespace switchyard::models {

// DeepSeek-V3's, like those below.
struct LatentDefaults {
  std::optional<int64_t> query_rank = 1536;
  int64_t plain_dim = 128;
  int64_t value_dim = 128;
  bool has_interleave_key = true;  // Otherwise RoPE always pairs neighbours.
};

struct IndexerDefaults {
  int64_t heads;
  bool is_interleaved;
  std::vector<bool> is_shared;  // For each layer, or empty.
};

// Gives every layer latent attention, which is sparse with an `indexer`.
void read_latent_attention(ConfigReader& file, ModelConfig& config, const LatentDefaults& defaults,
                           const std::optional<IndexerDefaults>& indexer = {});

struct SharedExpertDefaults {
  int64_t count = 256;
  int64_t top_k = 8;
  int64_t size = 2048;
  int64_t shared = 1;
  int64_t dense_size = 18432;
  int64_t dense_layers = 3;
  bool has_layer_list = false;  // mlp_layer_types may say which layers are dense.
};

// Routed and shared experts, after some dense layers.
void read_shared_experts(ConfigReader& file, ModelConfig& config,
                         const SharedExpertDefaults& defaults);

struct GroupedRouterDefaults {
  double scale = 2.5;
  int64_t groups = 8;
  int64_t groups_kept = 4;
};

void read_expert_groups(ConfigReader& file, ModelConfig& config,
                        const GroupedRouterDefaults& defaults);
void read_sequence_aux_loss(ConfigReader& file, ModelConfig& config);
// Both of those, for sigmoid scores that a bias balances.
void read_biased_router(ConfigReader& file, ModelConfig& config,
                        const GroupedRouterDefaults& defaults);

// The layer for multi-token prediction is like the first, which selects its own keys.
void read_prediction_layer(ConfigReader& file, ModelConfig& config);

void describe_shared_experts(const ModelConfig& config, GgufSpec& spec);
// With latent attention too.
GgufSpec latent_gguf(const ModelConfig& config, std::string architecture);
GgufSpec deepseek2_gguf(const ModelConfig& config);
Serving latent_serving();

}  // namespace switchyard::models
