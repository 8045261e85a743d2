// Causal attention on one thread, for one sequence and the heads that share one head of keys.
#pragma once

#include <cstdint>

namespace switchyard::kernels::simd {

// Each head's channels lie side by side.
struct Heads {
  void* data;
  int64_t position_stride;  // These two are in elements.
  int64_t head_stride;
};

struct Attention {
  Heads q;
  Heads k;
  Heads v;
  Heads y;
  Heads log_sums;    // One float32 channel: the log of each softmax's denominator.
  bool is_bfloat16;  // It needs multiplies_bfloat16(), even widths and a positive scale.
  int64_t heads;
  int64_t queries;  // They are the last of the positions.
  int64_t keys;
  int64_t key_width;
  int64_t value_width;
  const int64_t* first_keys;  // The earliest that each query sees. They never fall.
  float scale;
  int64_t part;  // The call takes every parts-th tile of queries, from this one on.
  int64_t parts;
};

struct AttentionGradients {
  Heads y;  // Given.
  Heads q;
  Heads k;  // These two are float32, and are summed over the part's queries only.
  Heads v;
};

void attend(const Attention& task);  // Writes y and log_sums.
void differentiate(const Attention& task, const AttentionGradients& gradients);

}  // namespace switchyard::kernels::simd
