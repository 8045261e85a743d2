#pragma once

#include "data/sample_order.h"
#include "trainer/stages.h"

namespace switchyard::trainer {

// Of the whole global batch, and the same on every rank.
struct StepStats {
  int64_t step;
  double loss;  // Cross-entropy alone.
  double aux_loss;
  double grad_norm;  // Before clipping.
  double lr;
  at::Tensor load_LE;
  double dropped;  // The fraction of that load which found its expert full.
};

// A model in training, on one rank of a mesh. Every rank makes the same calls.
class Trainer {
 public:
  // Does not communicate. `inputs` must outlive this.
  Trainer(const Inputs& inputs, parallel::Mesh mesh);

  // Throws a JobError, on every rank and with the weights untouched, if the loss or the gradient
  // is not finite.
  StepStats step();
  double validation_loss();
  // The same on given data: this rank's microbatches of one global batch, or of each of `count`.
  using Microbatches = std::vector<data::Batch>;
  StepStats step(const Microbatches& batches);
  double mean_loss(int64_t count, const std::function<Microbatches(int64_t)>& global_batch);
  // The weights, into `file` on the first rank. Returns their type: the job's, unless they would
  // overflow it. Throws a JobError, on every rank, if one is not finite.
  at::ScalarType save(const fs::path& file);

  // Shows the first rank each whole tensor of the weights, or of the last step's gradients.
  void gather(at::Tensor nn::Piece::* field,
              const std::function<void(const models::FileTensor&, const at::Tensor&)>& visit);

  const std::vector<nn::Piece>& pieces() const { return stages_.weights().pieces(); }
  const at::Tensor& expert_bias() const { return stages_.expert_bias(); }
  std::vector<compile::RegionReport> reports() const { return stages_.reports(); }

 private:
  Microbatches microbatches(const data::Corpus& corpus, const data::SampleOrder* order,
                            int64_t global_batch) const;
  double count_labels(const Microbatches& batches) const;

  const Inputs& inputs_;
  const Job& job_;
  parallel::Mesh mesh_;
  at::Device device_ = at::kCPU;
  Stages stages_;
  AdamW optimizer_;
  data::SampleOrder order_;
  int64_t steps_done_ = 0;
};

}  // namespace switchyard::trainer
