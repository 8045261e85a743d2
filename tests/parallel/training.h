// The tiny job on a layout of this job's ranks, or on this process alone.
#pragma once

#include "tests/support.h"
#include "tests/words.h"
#include "trainer/trainer.h"

namespace switchyard::test {

using Flags = Words;
using Named = std::map<std::string, Tensor>;

// "tensor=2 expert=4 schedule=GPipe", as flags. Words that are flags already stay as they are.
Flags layout(const std::string& words);

struct Training {
  // Looped back, it is alone but shards and exchanges all the same, through the device's back end.
  enum Where : uint8_t { kAlone, kLoopedBack, kOnAllRanks };

  // Alone, it is also eager.
  Training(Where where, const Flags& flags, at::Device device = at::kCPU);

  // Each whole tensor. Only the first of all ranks gets them.
  Named weights() { return gather(&nn::Piece::values); }
  Named gradients() { return gather(&nn::Piece::gradients); }
  Named gather(Tensor nn::Piece::* field);

  // Draws the initial weights again, and lets `change` write to each.
  void edit_weights(const std::function<void(const std::string&, const Tensor&)>& change);

  Scratch scratch;
  trainer::Inputs inputs;
  parallel::Mesh mesh;
  trainer::Trainer trainer;
};

// On the first rank.
void expect_close(const Named& got, const Named& want, double tolerance);

// Takes a step of each, and compares the statistics and the raw gradients.
trainer::StepStats expect_the_same_step(Training& together, Training& alone);

void expect_one_trace_per_region(const trainer::Trainer& trainer);

}  // namespace switchyard::test
