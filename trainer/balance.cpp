#include "trainer/balance.h"

namespace switchyard::trainer {

using at::Tensor;
using models::Routed;

Balancer::Balancer(const Inputs& inputs, models::LanguageModel& model)
    : job_(inputs.job),
      model_(model),
      floats_(at::TensorOptions(at::kFloat).device(inputs.device)) {
  const models::ModelConfig& config = model.config();
  if (config.num_experts == 0) return;
  num_sums_ = models::make_router(config)->num_sums();
  if (job_.moe.load_balance_coeff > 0 && !config.balance.stores_bias)
    bias_LE_ = at::zeros({std::ssize(config.layers), config.num_experts}, floats_);
}

std::vector<nn::Piece> Balancer::hold(int64_t layer, bool is_first_copy) {
  held_layers_.push_back(layer);
  std::vector<nn::Piece> states;
  for (const nn::NamedParameter& parameter : model_.block_parameters(layer)) {
    if (!parameter.slot->is_state()) continue;
    const Tensor value = at::zeros((*parameter.slot)->sizes(), floats_);
    parameter.slot->bind(value);
    states.push_back({parameter, 0, value.view(-1), Tensor(), is_first_copy});
  }
  return states;
}

bool Balancer::needs_whole_load() const {
  return num_sums_ > 0 && job_.moe.aux_loss_scope == AuxLossScope::kBatch &&
         job_.moe.aux_loss_coeff > 0;
}

RoutingLosses Balancer::losses(const Tensor& sums_LN, const Tensor& load_LE,
                               const Tensor& tokens) const {
  const models::ModelConfig& config = model_.config();
  const Tensor means_N = sums_LN.sum(0) / config.num_expert_layers();
  Tensor aux = means_N[Routed::kAuxLoss] / job_.training.global_batch_size;
  if (job_.moe.aux_loss_scope == AuxLossScope::kBatch && load_LE.defined()) {
    const Tensor probability_LE = sums_LN.narrow(1, Routed::kProbabilities, config.num_experts);
    aux = (load_LE / tokens * probability_LE).sum() / tokens * config.num_experts /
          config.num_expert_layers();
  }
  return {aux, means_N[Routed::kZLoss] / tokens, means_N[Routed::kOwnLoss] / tokens};
}

Tensor Balancer::weighted_sum(const RoutingLosses& losses) const {
  return losses.aux * job_.moe.aux_loss_coeff.value_or(0) + losses.z * job_.moe.z_loss_coeff +
         losses.own;
}

void Balancer::update(const Tensor& means_LN, const Tensor& load_LE, const Tensor& healthy) {
  const at::NoGradGuard no_grad;
  const double step = job_.moe.load_balance_coeff.value_or(0);
  if (bias_LE_.defined()) models::balance_bias(bias_LE_, load_LE * healthy, step);
  for (const int64_t layer : held_layers_) {
    models::Router* router = model_.blocks()[layer]->router();
    if (router == nullptr) continue;
    std::vector<std::tuple<Tensor, Tensor, bool>> states;
    for (const auto& [name, slot] : model_.block_parameters(layer)) {
      if (slot->is_state())
        states.emplace_back(**slot, (*slot)->clone(), job_.optimizer.freezes(name));
    }
    if (states.empty()) continue;
    if (const Tensor bias_E = router->stored_bias(); bias_E.defined() && step > 0)
      models::balance_bias(bias_E, load_LE[layer], step);
    router->update(load_LE[layer], router->measures_in(means_LN[layer].to(at::kFloat)));
    for (const auto& [state, old, is_frozen] : states)
      state.copy_(is_frozen ? old : at::where(healthy, state, old));
  }
}

}  // namespace switchyard::trainer
