#include "models/layers/experts.h"

#include "kernels/permute.h"

namespace switchyard::models {

using enum nn::Sharding;

GroupedLinear::GroupedLinear(int64_t experts, int64_t inputs, int64_t outputs, bool has_bias)
    : LinearLayer(*this,
                  add_parameter("weight", unallocated({experts, outputs, inputs}), kByExpert)) {
  if (has_bias)
    bias_ = &add_parameter("bias", unallocated({experts, outputs}), kByExpert).start_at(0);
}

Tensor GroupedLinear::forward(const Tensor& x_RD, const Tensor& offsets_L) const {
  Tensor y_RF = multiply(x_RD, offsets_L);
  if (!bias_) return y_RF;
  const Tensor expert_R =
      at::searchsorted(offsets_L, at::arange(at::Scalar(x_RD.sym_size(0)), offsets_L.options()),
                       /*out_int32=*/false, /*right=*/true);
  // Rows past the last expert's were dropped, and must stay zero.
  const Tensor& bias_LF = **bias_;
  return y_RF +
         kernels::gather_rows(at::cat({bias_LF, at::zeros_like(bias_LF.slice(0, 0, 1))}), expert_R);
}

Experts::Experts(const ModelConfig& config)
    : activation_(config, *this),
      gate_proj_(add_child<GroupedLinear>("gate_proj", config.num_experts, config.hidden_size,
                                          config.expert_size, config.experts_have_biases)),
      up_proj_(add_child<GroupedLinear>("up_proj", config.num_experts, config.hidden_size,
                                        config.expert_size, config.experts_have_biases)),
      down_proj_(add_child<GroupedLinear>("down_proj", config.num_experts, config.expert_size,
                                          config.hidden_size, config.experts_have_biases)) {}

Tensor Experts::forward(const Tensor& x_UD, const Tensor& rows_R, const Tensor& gate_R,
                        const Tensor& offsets_L, const Tensor& inverse_UK) const {
  const Tensor x_RD = kernels::gather_rows(x_UD, rows_R, inverse_UK);
  const Tensor gate_RF = gate_proj_(x_RD, offsets_L);
  const Tensor hidden_RF = activation_(gate_RF, up_proj_(x_RD, offsets_L));
  // If the gate may go first, the backward needs no [R, D] output.
  const Tensor y_RD = down_proj_.is_linear()
                          ? down_proj_(hidden_RF * gate_R.unsqueeze(1), offsets_L)
                          : down_proj_(hidden_RF, offsets_L) * gate_R.unsqueeze(1);
  return kernels::sum_rows(y_RD, rows_R, x_UD.sym_size(0), inverse_UK);
}

}  // namespace switchyard::models
