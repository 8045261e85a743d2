// y = the sum over a token's K choices of gate_k * expert_k(x).
//
// E experts, of which L are on this rank; U tokens and R (token, expert) rows reach this rank.
#pragma once

#include "models/layers.h"

namespace switchyard::models {

struct Routing {
  Tensor choice_TK;
  Tensor gate_TK;
  // Summed over sequences: E * sum_e f_e P_e, with f_e the choices of expert e per token and P_e
  // its mean probability. It is K per sequence when routing is balanced. Ranks that split a
  // sequence each get their share.
  Tensor aux_loss;
  Tensor load_E;  // Tokens per expert.
};

// Softmax scores and top-k choice, in float32 at any precision.
class Router final : public nn::Module, public nn::BuiltIn {
 public:
  explicit Router(const ModelConfig& config, parallel::SequenceSplit split = {});
  // The bias, if there is one, steers the choice and never reaches the gates. Padding chooses E,
  // which is no expert, and counts for nothing: it would all go to the same few.
  Routing forward(const Tensor& x_BSD, const Tensor& bias_E = {},
                  const Tensor& is_token_BS = {}) const;

 private:
  parallel::SequenceSplit split_;
  nn::Parameter& weight_;
  nn::Attr<int64_t>& top_k_;
  nn::Attr<bool>& normalize_;
};

// Moves each expert's bias by `step` against its load, and keeps a layer's mean (Wang et al.,
// arXiv:2408.15664). The bias is float32 and the load int64: in bfloat16 both would stall.
void balance_bias(const Tensor& bias_LE, const Tensor& load_LE, double step);

// One linear layer per expert, stacked, applied to rows sorted by expert.
class GroupedLinear final : public nn::Layer<GroupedLinear>, public Projection, public nn::BuiltIn {
 public:
  GroupedLinear(int64_t experts, int64_t inputs, int64_t outputs);
  Tensor forward(const Tensor& x_RD, const Tensor& offsets_L) const;
};

// SwiGLU experts. They gather their rows, and sum the weighted results back per token.
class Experts final : public nn::Layer<Experts>, public nn::BuiltIn {
 public:
  explicit Experts(const ModelConfig& config);
  Tensor forward(const Tensor& x_UD, const Tensor& rows_R, const Tensor& gate_R,
                 const Tensor& offsets_L) const;

 private:
  GroupedLinear& gate_proj_;
  GroupedLinear& up_proj_;
  GroupedLinear& down_proj_;
};

}  // namespace switchyard::models
