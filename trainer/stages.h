#pragma once

#include "parallel/data_parallel.h"
#include "parallel/pipeline.h"
#include "trainer/balance.h"
#include "trainer/objectives/terms.h"

namespace switchyard::trainer {

// What the sums over a global batch are divided by. K counts the objective's terms.
struct Counts {
  at::Tensor items_K;
  at::Tensor tokens;  // Padding is no token.
};

// What one rank's forward passes add up to. The sum over all ranks is the whole batch's.
struct Totals {
  at::Tensor terms_K;  // Each is summed over its items.
  at::Tensor dropped;
  at::Tensor sums_LN;  // See Balancer.
  at::Tensor load_LE;
};

// This rank's part of a model: its pipeline stages, split, sharded and compiled as the job says.
class Stages {
 public:
  // Does not communicate. `inputs` and `mesh` must outlive this. Without `fills_weights`, those
  // that a checkpoint holds are left for the caller to write.
  Stages(const Inputs& inputs, const parallel::Mesh& mesh, bool fills_weights = true);

  // Runs the microbatches, each of whole sequences. Given the global batch's `counts`, in float32
  // and at least 1, it also leaves the gradients of the training loss in the pieces.
  Totals run(const std::vector<data::Batch>& microbatches, const std::optional<Counts>& counts);

  models::LanguageModel& model() { return *model_; }
  const Terms& terms() const { return terms_; }
  Balancer& balancer() { return balancer_; }
  const at::Tensor& expert_bias() const { return balancer_.expert_bias(); }
  // The weights', then the states'.
  const std::vector<nn::Piece>& pieces() const { return pieces_; }
  parallel::ShardedWeights& weights() { return weights_; }
  std::vector<compile::RegionReport> reports() const;

 private:
  // One run of all microbatches.
  struct BatchPass {
    std::optional<Counts> counts;
    bool only_routes = false;
    at::Tensor whole_load_LE;  // If an earlier pass has counted it.
  };

  void set_training(bool is_training);
  Totals run_pass(const std::vector<data::Batch>& microbatches, const BatchPass& plan);
  parallel::ShardedWeights parallelize();
  std::vector<parallel::Unit> list_units();
  parallel::LayerRange layers_of(int64_t stage) const {
    return schedule_.layers_of(stage, inputs_.config.num_layers,
                               inputs_.config.dependent_layers(inputs_.job.training.seq_len));
  }
  int64_t find_first_trained_stage();
  parallel::StageWork::Result forward(int64_t stage, at::Tensor x_BSD, const data::Batch& batch,
                                      const BatchPass& plan, Totals& totals);
  at::Tensor embed(const at::Tensor& ids_BS);
  // Its loss is the routers'.
  parallel::StageWork::Result run_layers(parallel::LayerRange layers, at::Tensor x_BSD,
                                         const models::BlockContext& context, const BatchPass& plan,
                                         Totals& totals);
  at::Tensor objective_loss(const at::Tensor& x_BSD, const data::Batch& batch,
                            const models::BlockContext& context, const BatchPass& plan,
                            Totals& totals);
  at::Tensor routing_loss(parallel::LayerRange layers, const at::Tensor& sums_LN,
                          const BatchPass& plan, const Totals& totals) const;

  const Inputs& inputs_;
  const parallel::Mesh& mesh_;
  at::TensorOptions compute_in_;
  parallel::PipelineSchedule schedule_;
  std::unique_ptr<models::LanguageModel> model_;
  Balancer balancer_;
  models::BlockRunner runner_;
  std::optional<bool> is_training_;  // What the runner is set up for.
  // A region, so that the table's gradient goes straight into its buffer.
  compile::TypedRegion<models::LanguageModel, at::Tensor, at::Tensor> embed_;
  compile::TypedRegion<models::LanguageModel, models::PredictionLayer::Input, at::Tensor>
      prediction_input_;
  CompiledHead head_;
  AnyObjective objective_;
  Terms terms_;
  models::Rope rope_;
  std::map<int64_t, size_t> block_units_;  // By layer. A prediction layer is in the head's.
  std::vector<size_t> head_units_;
  parallel::ShardedWeights weights_;
  std::vector<nn::Piece> pieces_;
  int64_t first_trained_stage_;
};

}  // namespace switchyard::trainer
