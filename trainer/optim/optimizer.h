// The optimiser's step on the pieces that this rank holds. Frozen ones have no state.
//
// Clipping is `gradient_scale`, so it costs no pass of its own. That is a float32 scalar on the
// device; if it is NaN, nothing changes.
#pragma once

#include "trainer/optim/muon.h"

namespace switchyard::trainer {

// AdamW (Loshchilov and Hutter, arXiv:1711.05101), for those of the pieces that the settings give
// it. It also updates their rounded copies.
class AdamW {
 public:
  AdamW(const std::vector<nn::Piece>& pieces, OptimizerSettings settings);

  void update(double lr, const at::Tensor& gradient_scale);

  void list_state(State& state) const;
  void set_steps(int64_t steps) { steps_ = steps; }

 private:
  struct Trained {
    nn::Piece piece;
    at::Tensor mean;
    at::Tensor variance;
    double weight_decay;
  };

  OptimizerSettings settings_;
  std::vector<Trained> trained_;
  int64_t steps_ = 0;
};

class Optimizer {
 public:
  // Does not communicate.
  Optimizer(nn::Module& model, const std::vector<nn::Piece>& pieces, const parallel::Mesh& mesh,
            const OptimizerSettings& settings, at::ScalarType compute_dtype);

  void update(double lr, const at::Tensor& gradient_scale);  // All ranks call it.

  // For checkpoints: appends the live tensors, kind by kind.
  void list_state(State& state) const;
  void set_steps(int64_t steps) { adamw_.set_steps(steps); }

 private:
  AdamW adamw_;
  Muon muon_;
};

}  // namespace switchyard::trainer
