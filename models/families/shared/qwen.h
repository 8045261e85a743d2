// What Qwen's families share.
#pragma once

#include "models/family.h"

namespace switchyard::models {

// use_sliding_window and its keys. `slides` is given a layer and max_window_layers.
void read_qwen_windows(ConfigReader& file, ModelConfig& config,
                       const std::function<bool(int64_t layer, int64_t most)>& slides);

// Experts of moe_intermediate_size in every layer.
void read_qwen_experts(ConfigReader& file, ModelConfig& config, int64_t count, int64_t top_k,
                       int64_t size);
// decoder_sparse_step and mlp_only_layers, which take them away again.
void read_dense_layers(ConfigReader& file, ModelConfig& config, int64_t dense_size);
GgufLimit experts_in_every_layer(const ModelConfig& config);

void read_gated_shared_expert(ConfigReader& file, ModelConfig& config, int64_t size);
void describe_gated_shared_expert(const ModelConfig& config, GgufSpec& spec);

// Gated delta networks, with gated attention in every few layers, and zero-centred norms.
enum class Hybrid : uint8_t { kQwen3Next, kQwen35 };
void read_hybrid_mixers(ConfigReader& file, ModelConfig& config, Hybrid form);
GgufSpec hybrid_gguf(const ModelConfig& config, std::string architecture, Hybrid form);
Serving hybrid_serving();

}  // namespace switchyard::models
