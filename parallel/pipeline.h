// Pipeline parallelism: GPipe (arXiv:1811.06965), and 1F1B, plain or interleaved
// (arXiv:2104.04473). With P ranks, rank r runs the stages r, r + P, r + 2P and so on. Without a
// pipeline, 1F1B is plain gradient accumulation.
#pragma once

#include "parallel/degrees.h"
#include "parallel/group.h"

namespace switchyard::parallel {

struct Pass {
  bool is_backward;
  int64_t stage;
  int64_t microbatch;
};

class PipelineSchedule {
 public:
  // GPipe runs `flush` forwards and then their backwards. The others never pause within a step.
  PipelineSchedule(const Degrees& degrees, int64_t flush);

  int64_t num_stages() const { return ranks_ * stages_per_rank_; }
  std::vector<Pass> passes(int64_t rank, int64_t microbatches) const;
  // The most forwards whose activations a rank holds at once.
  int64_t depth(int64_t rank) const;
  // A rank may wait for a send once it has made this many more in that direction: the receiver then
  // needs nothing further from it to get there.
  int64_t send_window() const { return depth(0) + ranks_; }

 private:
  int64_t ranks_;
  int64_t stages_per_rank_;
  int64_t flush_;  // 0 for 1F1B.
};

// What a rank does in a pass.
struct StageWork {
  struct Result {
    Tensor x;     // For the next stage, if there is one.
    Tensor loss;  // This stage's term of what is minimised.
  };

  // `x` is undefined on the first stage.
  std::function<Result(const Pass& pass, const Tensor& x)> forward;
  // `is_last` on a stage's last of the step. Without this function, only forwards run.
  std::function<void(const std::vector<Tensor>& roots, const std::vector<Tensor>& gradients,
                     bool is_last)>
      backward;
  std::function<Tensor()> make_buffer;  // An empty tensor like those between stages.
};

// A receive is posted one pass early, so the group's back end must not hold up sends behind it.
void run_pipeline(const PipelineSchedule& schedule, const Group& group, int64_t microbatches,
                  const StageWork& work);

}  // namespace switchyard::parallel
