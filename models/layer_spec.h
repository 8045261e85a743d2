// What one decoder layer is made of. A family sets only what differs from attention, an MLP or
// experts, and two RMS norms; parse_model_config() fills in the rest.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace switchyard::parallel {
class Axis;
struct SequenceSplit;
}  // namespace switchyard::parallel

namespace switchyard::models {

class Mixer;
class TokenLayer;
struct LayerConfig;
struct ModelConfig;

// What a mixer needs for each token, beyond its weights' matmuls. MFU and `plan` rest on it.
struct MixerCost {
  int64_t multiply_adds = 0;               // In the forward pass.
  int64_t multiply_adds_per_position = 0;  // For each position within the layer's window.
  int64_t saved_costly = 0;  // Numbers kept for the backward pass, even by selective checkpointing.
  int64_t saved_cheap = 0;   // Those that it computes again.
  int64_t exchanged = 0;     // Numbers that other ranks get under context parallelism.
  int64_t redistributed = 0;  // Those that go from a rank's positions to the ranks of their heads.
  int64_t gpu_workspace = 0;  // Bytes that a GPU needs during its backward pass alone.
};

// For sparse attention, in which each query sees only the keys that were selected for it.
struct KeySelection {
  int64_t count = 0;       // For each query. 0 is no selection.
  bool is_shared = false;  // It takes the previous layer's. Otherwise Mixer::select() makes one.
};

// The part of a layer through which tokens see each other. The defaults are the safe ones.
struct MixerSpec {
  using Factory = std::function<std::unique_ptr<Mixer>(const ModelConfig&, const LayerConfig&,
                                                       const parallel::SequenceSplit&)>;
  // A number of heads, and the key that sets it.
  using Heads = std::pair<std::string, int64_t>;

  // Layers of one kind share their compiled regions, which are named after it.
  std::string kind;
  std::string name = "self_attn";  // In files, under model.layers.N.
  Factory make;
  // Whether it restarts where Span::positions_BS is 0. If not, isolated documents are refused.
  bool isolates_documents = false;
  // Whether it works on one rank's chunks under context parallelism. If not, every rank runs it on
  // whole sequences, as under tensor parallelism if none of its parameters is split.
  bool splits_context = false;
  // Whether it works on one rank's positions under tensor parallelism, with no parameter split.
  bool splits_positions = false;
  KeySelection selection;
  std::vector<Heads> heads;  // A tensor-parallel degree that does not divide these is refused.
  MixerCost cost;
};

// A layer's norms, by their names in files. One without a name is left out.
struct NormNames {
  std::string mixer_input = "input_layernorm";
  std::string mixer_output;
  std::string mlp_input = "post_attention_layernorm";
  std::string mlp_output;
  // With this one, the experts have their own norm, and the router reads the residual itself.
  std::string experts_input;
  std::string experts_output;  // These two come before the sum that `mlp_output` takes.
  std::string shared_output;
};

struct LayerConfig {
  bool has_experts = false;
  int64_t window = 0;  // How many positions a token sees, its own included; 0 is all.
  MixerSpec mixer;     // Attention, unless it has a `make`.
  // In place of the gated MLP that takes every token: a dense layer's, or the shared experts.
  std::function<std::unique_ptr<TokenLayer>(const ModelConfig&, int64_t width,
                                            const parallel::Axis& tensor)>
      make_mlp;
  NormNames norms;
  std::string output_scale;  // If named, a stored number that multiplies the layer's result.
};

// Causal attention with the config's heads, all of whose mixing is done by Attention::attend().
MixerSpec attention_spec(const ModelConfig& config, MixerSpec::Factory make);
// The mixer of a layer whose family names none.
MixerSpec default_mixer(const ModelConfig& config);

}  // namespace switchyard::models
