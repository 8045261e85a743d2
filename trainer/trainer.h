#pragma once

#include "data/sample_order.h"
#include "parallel/data_parallel.h"
#include "trainer/inputs.h"

namespace switchyard::trainer {

// Of the whole global batch, and the same on every rank.
struct StepStats {
  int64_t step;
  double loss;  // Cross-entropy alone.
  double aux_loss;
  double grad_norm;  // Before clipping.
  double lr;
  at::Tensor load_LE;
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
  // The weights, into `file` on the first rank. Returns their type: the job's, unless they would
  // overflow it. Throws a JobError, on every rank, if one is not finite.
  at::ScalarType save(const fs::path& file);

  models::LanguageModel& model() { return model_; }
  std::vector<compile::RegionReport> reports() const;

 private:
  struct Totals {
    at::Tensor loss;
    at::Tensor aux_loss;
    at::Tensor load_LE;
  };

  std::vector<nn::FlatBuffer> parallelize();
  std::vector<data::Batch> local_batches(const data::Corpus& corpus, const data::SampleOrder* order,
                                         int64_t global_batch) const;
  Totals forward_backward(const std::vector<data::Batch>& batches, double num_labels);

  const Inputs& inputs_;
  const Job& job_;
  parallel::Mesh mesh_;
  at::Device device_ = at::kCPU;
  models::LanguageModel model_;
  models::BlockRunner runner_;
  compile::Region loss_;
  std::vector<nn::FlatBuffer> buffers_;
  parallel::GradientReducer gradients_;
  AdamW optimizer_;
  data::SampleOrder order_;
  int64_t steps_done_ = 0;
};

}  // namespace switchyard::trainer
