#pragma once

#include "base/options.h"
#include "nn/flat_buffer.h"

namespace switchyard::trainer {

// The `optimizer` section of a job.
struct OptimizerSettings {
  static constexpr double kFromScratchLr = 8e-4;

  std::string name = "AdamW";
  std::optional<double> lr;
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;
  std::vector<std::string> no_decay;

  void declare(Options& options);
  bool decays(const std::string& parameter) const;
  // Rejects a no_decay pattern that matches none of the model's parameters.
  void check(nn::Module& model) const;
};

// AdamW (Loshchilov and Hutter, arXiv:1711.05101) on the pieces that this rank holds.
class AdamW {
 public:
  AdamW(const std::vector<nn::Piece>& pieces, OptimizerSettings settings);

  // Clipping is `gradient_scale`, so it costs no pass of its own. That is a float32 scalar on the
  // device; if it is NaN, nothing changes.
  void update(double lr, const at::Tensor& gradient_scale);

  // For checkpoints. The moments are those of a piece, by its index.
  const at::Tensor& mean(size_t piece) const { return states_[piece].mean; }
  const at::Tensor& variance(size_t piece) const { return states_[piece].variance; }
  void set_steps(int64_t steps) { steps_ = steps; }

 private:
  struct State {
    at::Tensor weight;
    at::Tensor gradient;
    at::Tensor mean;
    at::Tensor variance;
    double weight_decay;
  };

  OptimizerSettings settings_;
  std::vector<State> states_;
  int64_t steps_ = 0;
};

}  // namespace switchyard::trainer
