// How llama.cpp sees a model: its architecture, its keys and tensors, and what it cannot run. A
// family states only what differs from Llama, and quantize/export/gguf/ writes the file.
#pragma once

#include <map>

#include "formats/gguf_layout.h"
#include "models/config.h"

namespace switchyard::models {

// Each architecture has one fixed graph, which would ignore any other setting without a word. So a
// model that uses one of these is refused, unless its family says that the graph has it.
struct GgufGraph {
  bool attention_biases = false;
  bool attention_clip = false;
  bool windows = false;
  bool llama3_rope = false;
  bool multipliers = false;  // Of the embedding, the attention scores, the residual and the logits.
  // The parts that a family may replace. A plain router takes the top k of a softmax.
  bool own_mixer = false;
  bool own_mlp = false;
  bool own_router = false;
  bool own_norm = false;
  bool own_activation = false;
  bool transforms = false;
};

// A model for which `holds` is false is refused: "llama.cpp runs FAMILY only CONDITION".
struct GgufLimit {
  bool holds;
  std::string condition;
};

// A tensor of the file, and how it is made from one of ours.
struct GgufTensor {
  using Function = std::function<at::Tensor(const at::Tensor&)>;

  std::string role;        // Its name without blk.N and the suffix, as in attn_q.
  bool has_suffix = true;  // .bias if our name ends in "bias", and otherwise .weight.
  // From the indices of our rows to those that it takes, in order. Unset, it takes all.
  Function rows;
  // The order of our equal runs of columns, if it is another. No block of a type may cross two
  // runs.
  std::vector<int64_t> column_runs;
  std::vector<int64_t> sizes;  // Outermost first, if they are not ours.
  // Each of the sizes[0] runs of rows is transposed. Blocks would then run across our groups, so
  // the tensor is never rounded.
  bool is_transposed = false;
  bool is_float32 = false;  // As all but matrices are anyway.
  // For a float32 tensor that llama.cpp wants in another form, such as a norm's weight plus 1. Each
  // is the other's inverse, and works element by element.
  Function to_file;
  Function from_file;
};

struct GgufSpec {
  std::string architecture;
  GgufGraph graph;
  std::vector<GgufLimit> limits;
  // Its RoPE pairs neighbouring channels where ours pairs the halves of a head, so the rows of
  // q_proj and k_proj are reordered.
  bool pairs_neighbours = false;
  bool needs_own_head = false;  // It cannot use the embedding for one.
  bool counts_as_70b = false;   // llama-quantize gives the values of such a model more bits.

  // Keys come without the architecture's name. One that Llama has too replaces its value.
  formats::GgufMetadata mixer_keys;  // They follow those of the heads.
  formats::GgufMetadata keys;        // They come last.
  // In place of rope.scaling.attn_factor, for a graph that applies YaRN's temperature its own way.
  std::optional<formats::GgufMetadata> yarn_keys;

  std::vector<float> rope_divisors;  // For rope_freqs, in place of those of Llama 3's RoPE.

  // By our name, without model.layers.N and without .weight or .bias. They go before the names of
  // the shared layers in quantize/export/gguf/gguf_tensors.cpp.
  std::map<std::string, std::vector<GgufTensor>, std::less<>> tensors;
};

inline formats::GgufValue gguf_count(int64_t value) { return static_cast<uint32_t>(value); }
inline formats::GgufValue gguf_real(double value) { return static_cast<float>(value); }
// For the key expert_gating_func.
inline formats::GgufValue gguf_gating(const RouterConfig& router) {
  return gguf_count(router.is_sigmoid ? 2 : 1);
}

inline GgufLimit heads_fill_the_width(const ModelConfig& config) {
  return {config.head_dim * config.num_heads == config.hidden_size,
          "with head_dim x num_attention_heads equal to hidden_size"};
}

// For a norm whose gain is 1 plus its weight.
GgufTensor centred_norm(std::string role);

// For GgufTensor::rows. RoPE turns the last `rope_dim` of every `head_dim` rows, and this puts the
// two rows of each pair side by side.
GgufTensor::Function paired_rows(int64_t head_dim, int64_t rope_dim);
// Also for those: `count` rows of every `head_dim`, from `first` on.
GgufTensor::Function rows_of_heads(int64_t head_dim, int64_t first, int64_t count);

}  // namespace switchyard::models
