// Keeps the experts evenly loaded: by losses on the routers, by a bias on their choice, and by
// whatever a custom router does.
//
// L layers, of which those without experts have rows of zeros; N sums, as in models::Routed.
#pragma once

#include "trainer/inputs.h"

namespace switchyard::trainer {

// Means over layers, and over the tokens or the sequences of the global batch.
struct RoutingLosses {
  at::Tensor aux;
  at::Tensor z;
  at::Tensor own;
};

class Balancer {
 public:
  // Both must outlive this.
  Balancer(const Inputs& inputs, models::LanguageModel& model);

  // Gives memory to the states of a layer that this rank runs, and returns them.
  std::vector<nn::Piece> hold(int64_t layer, bool is_first_copy);
  // Defined if the job balances by a bias that the family has no place for.
  const at::Tensor& expert_bias() const { return bias_LE_; }
  int64_t num_sums() const { return num_sums_; }

  // Whether a loss needs the load of the whole global batch. If not, losses() does not read it.
  bool needs_whole_load() const;
  // They are linear in the sums, which may be those of some tokens in some layers. The load, of the
  // same layers, and the number of tokens are the global batch's.
  RoutingLosses losses(const at::Tensor& sums_LN, const at::Tensor& load_LE,
                       const at::Tensor& tokens) const;
  at::Tensor weighted_sum(const RoutingLosses& losses) const;

  // Ends a step, with the global batch's figures. Unless it is `healthy`, nothing changes.
  void update(const at::Tensor& means_LN, const at::Tensor& load_LE, const at::Tensor& healthy);

 private:
  const Job& job_;
  models::LanguageModel& model_;
  at::TensorOptions floats_;
  int64_t num_sums_ = 0;
  at::Tensor bias_LE_;
  std::vector<int64_t> held_layers_;
};

}  // namespace switchyard::trainer
