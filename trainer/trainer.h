#pragma once

#include "trainer/checkpoint/state.h"
#include "trainer/feed.h"
#include "trainer/optim/optimizer.h"
#include "trainer/stages.h"

namespace switchyard::trainer {

// Of the whole global batch, and the same on every rank.
struct StepStats {
  int64_t step;
  double loss;       // The objective, without the balancing losses.
  double grad_norm;  // Before clipping.
  double lr;
  int64_t batch;  // Counted from 1. It is the step, unless some were skipped.
  std::vector<TermMean> terms;

  double aux_loss = 0;  // These three are RoutingLosses.
  double z_loss = 0;
  double router_loss = 0;
  at::Tensor load_LE;   // On the host, as are
  at::Tensor means_LN;  // the routers' sums per token.
  double dropped = 0;   // The fraction of the load which found its expert full.
};

// A model in training, on one rank of a mesh. Every rank makes the same calls.
class Trainer {
 public:
  // Does not communicate. `inputs` must outlive this. Without `fills_weights`, they are left
  // for a checkpoint to fill.
  Trainer(const Inputs& inputs, parallel::Mesh mesh, bool fills_weights = true);

  // Queues a step, without waiting for the device. From the first step whose loss or gradient is
  // not finite, the device skips every update.
  void start_step();
  // Waits for the latest step. Throws a JobError, on every rank, if updates have been skipped.
  StepStats finish_step();
  StepStats step();  // Both.
  Losses validate();
  double validation_loss() { return validate().loss; }
  // The same on given data: this rank's microbatches of one global batch, or of each of several.
  using Microbatches = trainer::Microbatches;
  StepStats step(const Microbatches& batches);
  Losses mean_losses(int64_t num_batches, const std::function<Microbatches(int64_t)>& global_batch);
  // The weights, into `file` on the first rank. Returns their type: the job's, unless they would
  // overflow it. Throws a JobError, on every rank, if one is not finite. Not for a job with lora.r.
  at::ScalarType save(const fs::path& file);
  void require_finite_weights() const;  // Likewise.
  // What a job with lora.r has trained, on the first rank.
  models::Adapter gather_adapter();

  // These are all that the next step depends on; no step draws a random number. The tensors are the
  // live ones, so to resume is to overwrite them and go on from their progress.
  State state() const;
  Progress progress() const;
  void go_on_from(const Progress& progress);

  // Shows the first rank each whole tensor of the weights, or of the last step's gradients, which
  // are zeros for a frozen weight. The base under adapters is left out.
  void gather(at::Tensor nn::Piece::* field,
              const std::function<void(const models::FileTensor&, const at::Tensor&)>& visit);

  const Feed& feed() const { return feed_; }
  const std::vector<nn::Piece>& pieces() const { return stages_.pieces(); }
  const at::Tensor& expert_bias() const { return stages_.expert_bias(); }
  std::vector<compile::RegionReport> reports() const { return stages_.reports(); }

 private:
  // Scalars on the device, of the latest step or else of the first that was not healthy.
  struct Vitals {
    at::Tensor step;
    at::Tensor loss;
    at::Tensor grad_norm;
    at::Tensor healthy;  // Whether those two are finite.
  };

  void start_step(const Microbatches& batches);
  Counts count(const Microbatches& batches) const;
  void note_vitals(const at::Tensor& loss, const at::Tensor& grad_norm);
  std::vector<nn::Piece> saved_pieces() const;  // All but the base under adapters.
  bool weights_fit(at::ScalarType dtype) const;
  double learning_rate(int64_t step) const;

  const Inputs& inputs_;
  const Job& job_;
  parallel::Mesh mesh_;
  Stages stages_;
  Optimizer optimizer_;
  Feed feed_;
  std::vector<SavingSettings::Stretch> skipped_;
  int64_t steps_done_ = 0;
  int64_t batches_done_ = 0;
  at::TensorOptions doubles_;
  Vitals vitals_;
  Counts counts_;  // These two are of the latest step's global batch.
  Totals totals_;
};

}  // namespace switchyard::trainer
