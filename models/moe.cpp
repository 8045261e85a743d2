#include "models/moe.h"

#include "compile/checkpoint.h"
#include "kernels/matmul.h"
#include "kernels/permute.h"

namespace switchyard::models {

Router::Router(const ModelConfig& config, parallel::SequenceSplit split)
    : split_(std::move(split)),
      weight_(add_parameter("weight", unallocated({config.num_experts, config.hidden_size}))),
      top_k_(add_attr("top_k", config.top_k)),
      normalize_(add_attr("normalize", config.normalize_gates)) {
  weight_.keep_float32();
}

Routing Router::forward(const Tensor& x_BSD, const Tensor& bias_E,
                        const Tensor& is_token_BS) const {
  const Tensor score_TE = kernels::linear(x_BSD.flatten(0, 1).to(at::kFloat), *weight_).softmax(-1);
  const Tensor steered_TE = bias_E.defined() ? score_TE.detach() + bias_E : score_TE.detach();
  const Tensor choice_TK = compile::pin(std::get<1>(steered_TE.topk(*top_k_)));
  Tensor gate_TK = score_TE.gather(1, choice_TK);
  if (*normalize_) gate_TK = gate_TK / gate_TK.sum(-1, true);

  // Per sequence, so that the loss does not depend on how a batch is split.
  const c10::SymInt sequences = x_BSD.sym_size(0);
  const c10::SymInt positions = x_BSD.sym_size(1);
  const int64_t experts = score_TE.size(1);
  const Tensor score_BSE = score_TE.view_symint({sequences, positions, experts});
  const Tensor choices_BN = choice_TK.view_symint({sequences, -1});
  const auto count = [&](const Tensor& counts_BN) {
    return at::zeros_symint({sequences, experts}, choices_BN.options())
        .scatter_add(1, choices_BN, counts_BN);
  };
  gate_TK = gate_TK.to(x_BSD.scalar_type());
  if (!is_token_BS.defined()) {
    const Tensor load_BE = count(at::ones_like(choices_BN));
    const Tensor aux_loss = (split_.sum(load_BE) * score_BSE.mean(1)).sum() * experts /
                            at::Scalar(positions * split_.size() * split_.size());
    return {choice_TK, gate_TK, aux_loss, load_BE.sum(0)};
  }
  const Tensor is_token_T1 = is_token_BS.flatten().unsqueeze(1);
  const Tensor load_BE = count((at::ones_like(choice_TK) * is_token_T1).view_as(choices_BN));
  const Tensor whole_load_BE = split_.sum(load_BE).to(at::kFloat);
  const Tensor tokens_B1 = (whole_load_BE.sum(1, true) / *top_k_).clamp_min(1);
  const Tensor score_BE = (score_BSE * is_token_BS.unsqueeze(2)).sum(1);
  const Tensor aux_loss = (whole_load_BE * score_BE / tokens_B1.square()).sum() * experts;
  return {at::where(is_token_T1, choice_TK, experts), gate_TK, aux_loss, load_BE.sum(0)};
}

void balance_bias(const Tensor& bias_LE, const Tensor& load_LE, double step) {
  const Tensor move_LE = (load_LE.sum(1, true) - load_LE * load_LE.size(1)).sign() * step;
  bias_LE.add_(move_LE - move_LE.mean(1, true));
}

GroupedLinear::GroupedLinear(int64_t experts, int64_t inputs, int64_t outputs)
    : Projection(add_parameter("weight", unallocated({experts, outputs, inputs}),
                               nn::Sharding::kByExpert)) {}

Tensor GroupedLinear::forward(const Tensor& x_RD, const Tensor& offsets_L) const {
  return kernels::grouped_mm(x_RD, weight->mT(), offsets_L);
}

Experts::Experts(const ModelConfig& config)
    : gate_proj_(add_child<GroupedLinear>("gate_proj", config.num_experts, config.hidden_size,
                                          config.expert_size)),
      up_proj_(add_child<GroupedLinear>("up_proj", config.num_experts, config.hidden_size,
                                        config.expert_size)),
      down_proj_(add_child<GroupedLinear>("down_proj", config.num_experts, config.expert_size,
                                          config.hidden_size)) {}

Tensor Experts::forward(const Tensor& x_UD, const Tensor& rows_R, const Tensor& gate_R,
                        const Tensor& offsets_L) const {
  const Tensor x_RD = kernels::gather_rows(x_UD, rows_R);
  const Tensor gate_RF = gate_proj_(x_RD, offsets_L);
  const Tensor hidden_RF = at::silu(gate_RF) * up_proj_(x_RD, offsets_L);
  // The projection is linear, so the gate may go first; then the backward needs no [R, D] output.
  const Tensor y_RD = down_proj_(hidden_RF * gate_R.unsqueeze(1), offsets_L);
  return kernels::sum_rows(y_RD, rows_R, x_UD.sym_size(0));
}

}  // namespace switchyard::models
