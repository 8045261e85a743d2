#include "trainer/optim/muon.h"

#include "kernels/orthogonalize.h"

namespace switchyard::trainer {
namespace {

using at::Tensor;

// An orthogonal matrix's elements have a root mean square of 1 / sqrt(its longer side).
constexpr double kAdamWRootMeanSquare = 0.2;

}  // namespace

Muon::Muon(nn::Module& model, const std::vector<nn::Piece>& pieces, parallel::Mesh mesh,
           OptimizerSettings settings, at::ScalarType compute_dtype, int64_t round_elements)
    : mesh_(std::move(mesh)),
      settings_(std::move(settings)),
      compute_dtype_(compute_dtype),
      round_elements_(round_elements) {
  const auto is_ours = [&](const nn::NamedParameter& parameter) {
    return settings_.method(parameter) == OptimizerSettings::Method::kMuon;
  };
  std::ranges::copy_if(model.named_parameters(), std::back_inserter(parameters_), is_ours);
  for (const nn::Piece& piece : pieces) {
    if (!is_ours(piece.parameter)) continue;
    pieces_.push_back(piece);
    weights_.push_back(piece.values);
    gradients_.push_back(piece.gradients);
    momenta_.push_back(at::zeros_like(piece.values));
    decays_.push_back(settings_.decay(piece.parameter.name));
  }
}

void Muon::update(double lr, const Tensor& gradient_scale) {
  if (parameters_.empty()) return;
  if (!rounds_) rounds_ = parallel::plan_rounds(parameters_, pieces_, mesh_, round_elements_);
  const Tensor skip = gradient_scale.isnan();
  const Tensor rate = at::full_like(gradient_scale, lr).masked_fill_(skip, 0);
  for (size_t i = 0; i < pieces_.size(); ++i) {
    const Tensor target = gradients_[i] * gradient_scale;
    momenta_[i].lerp_(at::where(skip, momenta_[i], target), 1 - settings_.momentum);
    if (decays_[i] > 0) weights_[i].mul_(1 - rate * decays_[i]);
  }

  const at::TensorOptions floats = gradient_scale.options();
  for (const parallel::MatrixRound& round : *rounds_) {
    Tensor direction = round.pack(momenta_, floats);
    if (settings_.nesterov)
      direction =
          round.pack(gradients_, floats).mul_(gradient_scale).lerp_(direction, settings_.momentum);
    const Tensor direction_BMN = round.assemble(std::exchange(direction, {}).to(compute_dtype_));
    const Tensor step_BMN = kernels::orthogonalize(direction_BMN, settings_.ns_steps);
    const double scale =
        kAdamWRootMeanSquare * std::sqrt(std::max(step_BMN.size(1), step_BMN.size(2)));
    round.add_back(weights_, step_BMN.masked_fill_(skip, 0), -lr * scale);
  }
}

void Muon::list_state(State& state) const {
  for (size_t i = 0; i < pieces_.size(); ++i)
    state.push_back(HeldSlice::of(kMomenta, pieces_[i], momenta_[i]));
}

}  // namespace switchyard::trainer
