// Pipeline parallelism: GPipe (arXiv:1811.06965), and 1F1B, plain or interleaved
// (arXiv:2104.04473). With P ranks, rank r runs the stages r, r + P, r + 2P and so on. Without a
// pipeline, 1F1B is plain gradient accumulation.
#pragma once

#include "parallel/comm/group.h"
#include "parallel/degrees.h"

namespace switchyard::parallel {

struct Pass {
  bool is_backward;
  int64_t stage;
  int64_t microbatch;

  // The stages that it gets its input from and gives its result to. They may lie beyond the ends.
  int64_t source() const { return stage + (is_backward ? 1 : -1); }
  int64_t target() const { return stage + (is_backward ? -1 : 1); }
  auto operator<=>(const Pass&) const = default;
};

struct LayerRange {
  int64_t first;
  int64_t end;
};

class PipelineSchedule {
 public:
  // GPipe runs `flush` forwards and then their backwards. The others never pause within a step.
  PipelineSchedule(const Degrees& degrees, int64_t flush);

  int64_t num_stages() const { return ranks_ * stages_per_rank_; }
  std::vector<int64_t> stages_of(int64_t rank) const;
  // Earlier stages take any extra layers, since the last has the head.
  LayerRange layers_of(int64_t stage, int64_t num_layers,
                       const std::vector<int64_t>& dependent_layers = {}) const;
  std::vector<Pass> passes(int64_t rank, int64_t microbatches) const;
  // The most forwards whose activations a rank holds at once.
  int64_t depth(int64_t rank) const;
  // All ranks' passes, in the order in which they would end if a backward took two forwards' time.
  std::vector<Pass> timeline(int64_t microbatches, bool with_backwards) const;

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
  int64_t first_trained_stage = 0;      // Those before it are frozen, and get no gradient.
};

// Every rank starts its sends and receives in the order of the timeline. So the earliest message
// that has not arrived is the next for both its ranks, and a back end may take them one by one.
void run_pipeline(const PipelineSchedule& schedule, const Group& group, int64_t microbatches,
                  const StageWork& work);

}  // namespace switchyard::parallel
