// Tunes a model's parts in order, holding one at a time. Each is asked to give, from the output of
// the quantised parts before it, what the float model has at that depth.
//
// P batches in a pass, of which this rank has B sequences each. A sequence keeps its place in the
// batch, and each place has its own shuffle, so any number of ranks makes the same batches.
#pragma once

#include "quantize/borrowing.h"
#include "quantize/statistics.h"
#include "quantize/task.h"

namespace switchyard::quantize {

class BlockTuner {
 public:
  explicit BlockTuner(const Task& task);  // Which must outlive this.

  // Parts come in order, from kEmbeddingPart. All ranks call these.
  Outcome tune(int64_t part);
  // For one that was tuned earlier.
  void pass(int64_t part, const WeightReader& rounded, const NamedTensors& input_ranges);

  std::vector<compile::RegionReport> reports() const;

 private:
  // Runs the part on all sequences, in place. Returns the experts' load, if it has any.
  Tensor advance(Workbench& bench, int64_t part, Tensor& x_NSD) const;
  std::optional<BorrowedTokens> borrow(int64_t layer, const Tensor& load_E, Json& report);
  Tensor error(int64_t part, const Tensor& samples, bool ignores_outliers = false);
  double error_on_fixed_batch(int64_t part, const WeightSet& weights);
  void step(int64_t part, const WeightSet& weights, const std::optional<BorrowedTokens>& borrowed,
            int64_t iteration);
  int64_t min_expert_tokens() const;

  const Task& task_;
  int64_t batches_;
  Quantizers quantizers_;
  Workbench teacher_;
  Workbench student_;
  std::optional<InputStatistics> statistics_;
  compile::Region borrowed_;
  Tensor float_NSD_;  // N = P * B.
  Tensor quantized_NSD_;
};

}  // namespace switchyard::quantize
