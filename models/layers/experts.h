// y = the sum over a token's K choices of gate_k * expert_k(x).
//
// E experts, of which L are on this rank; U tokens and R (token, expert) rows reach this rank.
#pragma once

#include "models/layers/layers.h"
#include "parallel/expert_parallel.h"

namespace switchyard::models {

// One linear layer per expert, stacked, applied to rows sorted by expert.
class GroupedLinear final : public nn::Layer<GroupedLinear>,
                            public LinearLayer,
                            public nn::BuiltIn {
 public:
  GroupedLinear(int64_t experts, int64_t inputs, int64_t outputs, bool has_bias = false);
  Tensor forward(const Tensor& x_RD, const Tensor& offsets_L) const;
  // Whether scaling a row scales its result.
  bool is_linear() const { return bias_ == nullptr && has_linear_projections(); }

 private:
  nn::Parameter* bias_ = nullptr;
};

// Gated MLPs. They gather their rows, and sum the weighted results back per token.
class Experts final : public nn::Layer<Experts>, public nn::BuiltIn {
 public:
  explicit Experts(const ModelConfig& config);
  Tensor forward(const Tensor& x_UD, const Tensor& rows_R, const Tensor& gate_R,
                 const Tensor& offsets_L, const Tensor& inverse_UK = {}) const;
  Tensor run(const parallel::Dispatched& in) const {
    return (*this)(in.x_UD, in.rows_R, in.gate_R, in.offsets_L, in.inverse_UK);
  }

 private:
  Activation activation_;
  GroupedLinear& gate_proj_;
  GroupedLinear& up_proj_;
  GroupedLinear& down_proj_;
};

}  // namespace switchyard::models
