#include "trainer/optim/optimizer.h"

#include "kernels/optimizer_step.h"

namespace switchyard::trainer {

AdamW::AdamW(const std::vector<nn::Piece>& pieces, OptimizerSettings settings)
    : settings_(std::move(settings)) {
  for (const nn::Piece& piece : pieces) {
    if (settings_.method(piece.parameter) != OptimizerSettings::Method::kAdamW) continue;
    trained_.push_back({piece, at::zeros_like(piece.values), at::zeros_like(piece.values),
                        settings_.decay(piece.parameter.name)});
  }
}

void AdamW::update(double lr, const at::Tensor& gradient_scale) {
  ++steps_;
  for (const auto& [piece, mean, variance, weight_decay] : trained_) {
    kernels::adamw(piece.values, piece.gradients, mean, variance, steps_, lr, settings_.beta1,
                   settings_.beta2, settings_.eps, weight_decay, gradient_scale, piece.rounded);
  }
}

void AdamW::list_state(State& state) const {
  for (const Trained& one : trained_) state.push_back(HeldSlice::of(kMeans, one.piece, one.mean));
  for (const Trained& one : trained_)
    state.push_back(HeldSlice::of(kVariances, one.piece, one.variance));
}

Optimizer::Optimizer(nn::Module& model, const std::vector<nn::Piece>& pieces,
                     const parallel::Mesh& mesh, const OptimizerSettings& settings,
                     at::ScalarType compute_dtype)
    : adamw_(pieces, settings), muon_(model, pieces, mesh, settings, compute_dtype) {}

void Optimizer::update(double lr, const at::Tensor& gradient_scale) {
  adamw_.update(lr, gradient_scale);
  muon_.update(lr, gradient_scale);
}

void Optimizer::list_state(State& state) const {
  adamw_.list_state(state);
  muon_.list_state(state);
}

}  // namespace switchyard::trainer
