// What the delta rule's files share.
//
// Within a chunk, let g_i be the decay from its start up to and including position i, and D_ij the
// decay after position j up to i. With the state Z that the chunk starts from:
//
//   A  = beta_i D_ij (k_i . k_j) for j < i        M = D_ij (q_i . k_j) for j <= i
//   U  = inverse(I + A) (beta (V - g K Z))        what each position writes
//   Y  = g Q Z + M U
//   Z' = g_last Z + transpose(D_last K) U
#pragma once

#include "kernels/recurrent/delta_rule.h"

namespace switchyard::kernels::delta_rule {

inline constexpr int64_t kChunk = 64;

// Contiguous, and shaped like the inputs.
struct Gradients {
  Tensor q_BSGd;
  Tensor k_BSGd;
  Tensor v_BSHe;
  Tensor log_decay_BSH;
  Tensor beta_BSH;
};

// Each fills `out`. These two are for a CPU, in float32 or bfloat16.
void run_with_simd(const DeltaRuleInput& in, const DeltaRuleOutput& out);
void differentiate_with_simd(const DeltaRuleInput& in, const Tensor& dy_BSHe, const Gradients& out);

// For any device: batched matmuls over all heads and chunks, and three launches for each chunk.
void run_batched(const DeltaRuleInput& in, const DeltaRuleOutput& out);
void differentiate_batched(const DeltaRuleInput& in, const Tensor& dy_BSHe, const Gradients& out);

}  // namespace switchyard::kernels::delta_rule
