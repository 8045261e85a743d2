#pragma once

#include "parallel/data_parallel.h"
#include "parallel/pipeline.h"
#include "trainer/inputs.h"

namespace switchyard::trainer {

// What one rank's forward passes add up to. The sum over all ranks is the whole batch's.
struct Totals {
  at::Tensor loss;      // Cross-entropy, summed over tokens.
  at::Tensor aux_loss;  // The mean over layers, summed over sequences.
  at::Tensor dropped;
  at::Tensor load_LE;
};

// This rank's part of a model: its pipeline stages, split, sharded and compiled as the job says.
class Stages {
 public:
  // Does not communicate. `inputs` and `mesh` must outlive this. Without `fills_weights`, they
  // are left for the caller to write.
  Stages(const Inputs& inputs, const parallel::Mesh& mesh, bool fills_weights = true);

  // Runs the microbatches, each of whole sequences. With `weights` for the two losses, it also
  // leaves the gradients of their weighted sum in the pieces.
  struct LossWeights {
    at::Tensor loss;  // A float32 scalar.
    double aux_loss;
  };
  Totals run(const std::vector<data::Batch>& microbatches,
             const std::optional<LossWeights>& weights);

  models::LanguageModel& model() { return model_; }
  const at::Tensor& expert_bias() const { return runner_.expert_bias_LE; }
  const parallel::ShardedWeights& weights() const { return weights_; }
  std::vector<compile::RegionReport> reports() const;

 private:
  parallel::ShardedWeights parallelize();
  std::vector<parallel::Unit> list_units();
  std::pair<int64_t, int64_t> layers_of(int64_t stage) const;
  parallel::StageWork::Result forward(int64_t stage, at::Tensor x_BSD, const data::Batch& batch,
                                      const std::optional<LossWeights>& weights, Totals& totals);

  const Inputs& inputs_;
  const parallel::Mesh& mesh_;
  at::TensorOptions compute_in_;
  parallel::PipelineSchedule schedule_;
  models::LanguageModel model_;
  models::BlockRunner runner_;
  compile::Region loss_;
  models::Rope rope_;
  std::map<int64_t, size_t> block_units_;  // By layer.
  std::vector<size_t> head_units_;
  parallel::ShardedWeights weights_;
};

}  // namespace switchyard::trainer
