// Predicts a rank's memory and traffic from a job's shapes alone. docs/planning.md has the method.
#pragma once

#include "models/block.h"
#include "parallel/pipeline.h"
#include "trainer/job/job.h"

namespace switchyard::trainer {

// What can change without changing a job's results.
struct Arrangement {
  parallel::Degrees layout;
  CheckpointingSettings checkpointing;
  int64_t local_batch_size;

  int64_t microbatch_size() const { return layout.microbatch_size(local_batch_size); }
  parallel::PipelineSchedule schedule() const {
    return {layout, local_batch_size / microbatch_size()};
  }
};

// In bytes, at the peak of a step.
struct Footprint {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double in_transit = 0;  // Gathered or rounded weights, and gradients on their way.
  double activations = 0;
  double temporary = 0;  // What one block's backward or the loss head needs, and a save's copy.
  double nccl = 0;
  double program = 0;

  double total() const {
    return weights + gradients + optimizer + in_transit + activations + temporary + nccl + program;
  }
};

// What a rank sends in a step.
struct Transfer {
  const char* kind;
  double bytes;
  int64_t span;  // Its ranks lie within so many neighbours.
};

class Estimator {
 public:
  // The job and the config must outlive this.
  Estimator(const Job& job, const models::ModelConfig& config, int64_t ranks, bool on_gpus,
            at::ScalarType compute_dtype, int64_t ranks_per_node);

  Footprint memory(const Arrangement& arrangement) const;  // Of the largest rank.
  // The most host memory that a rank on a GPU pins for asynchronous saves.
  int64_t pinned_bytes(const Arrangement& arrangement) const;
  std::vector<Transfer> traffic(const Arrangement& arrangement) const;
  double flops_per_step() const { return flops_per_step_; }
  // A step's time over that of those FLOPs, from recomputing and from a pipeline's idle time.
  double slowdown(const Arrangement& arrangement) const;

 private:
  // The numbers that a backward needs for each token.
  struct Saved {
    double products = 0;  // Results of matrix products.
    double others = 0;

    double all() const { return products + others; }
  };

  // A block, the embedding or the head.
  struct Part {
    double whole = 0;     // Weights that every rank computes with,
    double matrices = 0;  // that tensor parallelism splits,
    double experts = 0;   // and that expert parallelism does.
    double trained = 0;
    double base = 0;  // Frozen under adapters.
    double moments = 0;
    bool has_muon = false;
    Saved mixer;
    Saved own;  // By the norms, the router and the MLP that takes every token.
    Saved routed;
    const models::MixerSpec* mixer_spec = nullptr;
    bool mixer_splits_tensor = false;
    bool repeats_combine = false;  // A recomputation needs the experts' results.

    double all() const { return whole + matrices + experts; }
    double share_with_masters() const { return 1 - base / all(); }
    double used(const parallel::Degrees& layout) const;
    // How many ranks run the mixer on the same positions, for want of a split.
    int64_t mixer_copies(const parallel::Degrees& layout) const;
    // The numbers of each token that every other context-parallel rank gets.
    int64_t exchanged(int64_t hidden_size) const;
  };

  Part measure(const std::vector<nn::NamedParameter>& parameters) const;
  void count_activations(Part& part, const models::Block& block,
                         const models::LayerConfig& layer) const;
  std::vector<const Part*> parts_of(const Arrangement& arrangement, int64_t rank) const;
  Footprint memory_of_rank(const Arrangement& arrangement, int64_t rank) const;
  void add_weights(Footprint& memory, const parallel::Degrees& layout,
                   const std::vector<const Part*>& parts) const;
  double saved_elements(const Arrangement& arrangement, int64_t rank) const;  // In a checkpoint.
  double nccl_bytes(const parallel::Degrees& layout) const;
  double token_exchanges(const Arrangement& arrangement) const;
  double saved_per_token(const Part& block, const Arrangement& arrangement) const;
  double sharded(const Part& part, const parallel::Degrees& layout) const;
  double exchanged_per_token(const parallel::Degrees& layout) const;
  double tokens_per_pass(const Arrangement& arrangement) const;
  double share_per_round(const Arrangement& arrangement) const;
  int64_t shards(const parallel::Degrees& layout) const;
  int64_t passes(const Arrangement& arrangement) const;

  const Job& job_;
  const models::ModelConfig& config_;
  int64_t ranks_;
  int64_t ranks_per_node_;
  bool on_gpus_;
  double bytes_;  // Of a number in the type to compute in.
  double flops_per_step_;
  double objective_bytes_;
  Part embedding_;
  std::vector<Part> blocks_;
  Part head_;
};

}  // namespace switchyard::trainer
