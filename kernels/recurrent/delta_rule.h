// The gated delta rule (Yang et al., arXiv:2412.06464). Each head keeps a state of d x e numbers:
//
//   state  = exp(log_decay) state
//   state += k transpose(beta (v - transpose(state) k))
//   y      = transpose(state) q
//
// B sequences, S positions, H heads of values, in G groups that share their queries and keys.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

struct DeltaRuleInput {
  Tensor q_BSGd;
  Tensor k_BSGd;
  Tensor v_BSHe;
  Tensor log_decay_BSH;  // These two are float32.
  Tensor beta_BSH;
  // If defined, the state restarts wherever these are 0. They are int64, and on the host.
  Tensor positions_BS;
  Tensor state_BHde;  // Before the first position, in float32. Undefined, it is zero.
};

struct DeltaRuleOutput {
  Tensor y_BSHe;
  Tensor state_BHde;  // After the last position. No gradient passes through either state.
};

// It works on a chunk of positions at a time, with matmuls. The state and all sums are float32, but
// for inputs of bfloat16 a CPU may round the matmuls' operands to that. The backward pass saves
// only the inputs, and time and memory are linear in S.
DeltaRuleOutput gated_delta_rule(const DeltaRuleInput& in);
// The bytes that its backward pass needs on a GPU, for each position and head.
int64_t delta_rule_workspace(int64_t key_dim, int64_t value_dim);

namespace reference {
DeltaRuleOutput gated_delta_rule(const DeltaRuleInput& in);  // One position at a time.
}

}  // namespace switchyard::kernels
