#pragma once

#include "trainer/objectives/cross_entropy.h"

namespace switchyard::trainer {

// Next-token prediction, and the prediction layer's guess at the token after that. See
// models/prediction_layer.h.
class MultiTokenPrediction final : public Objective {
 public:
  static constexpr const char* kTerm = "mtp";

  void declare(Options& options) override;
  bool is_implied(const Inputs& /*inputs*/) const override { return trains_prediction_layer(); }
  bool trains_prediction_layer() const override { return loss_coeff_ > 0; }
  void check(const Inputs& inputs) const override;

  std::vector<Term> terms() const override;
  TermValues evaluate(const Predictions& predictions, const data::Batch& batch) const override;

 private:
  double loss_coeff_ = 0;
};

}  // namespace switchyard::trainer
