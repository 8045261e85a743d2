// Running jobs over the stand-in, and reading its journal.
#pragma once

#include "tests/cuda/stand_in/stand_in.h"
#include "tests/support.h"
#include "tests/words.h"
#include "trainer/run.h"

namespace switchyard::test {

using stand_in::Journal;
using stand_in::Launch;
using ::testing::IsEmpty;

// Fails if the stand-in has refused any of the action's calls, even one whose error was ignored.
Journal journal_of(const std::function<void()>& action);

// Those whose kernel has `part` in its name.
std::vector<Launch> launches_of(const Journal& journal, std::string_view part);

// CUTLASS's kernel behind LibTorch's grouped matmul.
inline constexpr std::string_view kGroupedMatmul = "N7cutlass13device_kernel";

// Everything that occupies a stream of the GPU, apart from communication.
std::vector<stand_in::Place> computation_of(const Journal& journal);

// A job of configs/ on this rank's GPU. Its weights are never filled, since nothing reads them. It
// has taken a first step, which compiles its kernels and fills the allocator's cache.
struct WarmJob {
  WarmJob(const std::string& file, const Words& flags);

  Journal step() const;  // Without fetching its results, as between two logged steps.
  int64_t layers() const { return inputs->config.num_layers; }
  int64_t microbatches() const;  // Of this rank, in a step.
  // The most that the allocator has held, over what `switchyard plan` predicts for it.
  double share_of_planned_memory() const;

  trainer::Job job;
  std::unique_ptr<trainer::Inputs> inputs;
  std::unique_ptr<trainer::Trainer> trainer;
};

}  // namespace switchyard::test
