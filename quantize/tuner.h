// Tunes a model's blocks in order. Each is asked to give, from the output of the quantised blocks
// before it, what the float model has at that depth.
#pragma once

#include <map>

#include "models/language_model.h"
#include "quantize/quantizer.h"
#include "quantize/settings.h"

namespace switchyard::quantize {

using QuantizedWeights = std::map<std::string, QuantizedWeight>;  // By parameter name.

// auto-round packs experts one by one, and takes a stack apart only if it has the usual name.
inline bool can_pack_experts(const models::FileLayout& layout) {
  return layout.gate_up_stack == models::FileLayout().gate_up_stack;
}

// The weights of the blocks' projections, less the ignored ones. Routers, norms, embeddings and the
// head are never among them.
struct WeightChoice {
  std::vector<nn::NamedParameter> rounded;
  std::vector<std::string> unfit;  // These stay float: they have a side that 32 does not divide.
};

// Rejects a pattern that matches nothing, a model with nothing to round, and a group size that the
// format's readers could not load.
WeightChoice choose_weights(models::LanguageModel& model, const Plan& plan);

struct BlockReport {
  double rtn_loss;  // Mean squared error of the block's output, over all calibration sequences.
  double tuned_loss;
  std::vector<int64_t> tokens_per_expert;
};

class Tuner {
 public:
  // The model's own weights are never changed.
  Tuner(models::LanguageModel& model, const Plan& plan, const Tensor& calibration_ids_NS);

  QuantizedWeights round_to_nearest() const;
  // Tunes the next block, and adds its weights to `into`.
  BlockReport tune_next_block(QuantizedWeights& into);
  std::vector<compile::RegionReport> reports() const;

 private:
  struct Layer {
    nn::NamedParameter parameter;
    Rounding rounding;
  };
  struct Outcome {
    QuantizedWeights weights;
    models::BlockOutput output;
    double loss;
  };

  void descend(models::Block& block, std::vector<Layer>& layers, const Tensor& target_NSD);
  Outcome measure(models::Block& block, const std::vector<Layer>& layers, const Tensor& target_NSD);
  models::BlockOutput run_all(models::Block& block, const Tensor& x_NSD);

  models::LanguageModel& model_;
  Plan plan_;
  at::ScalarType dtype_;  // That blocks run in.
  std::vector<nn::NamedParameter> weights_;
  Quantizer quantizer_;
  models::BlockRunner runner_;
  models::Rope rope_;
  Tensor float_NSD_;
  Tensor quantized_NSD_;
  size_t next_block_ = 0;
};

}  // namespace switchyard::quantize
