#pragma once

#include "base/options.h"
#include "parallel/world.h"

namespace switchyard::parallel {

// The `parallelism` section of a job.
struct Degrees {
  int64_t replicate = 1;
  int64_t shard = -1;
  int64_t expert = 1;
  int64_t tensor = 1;
  int64_t context = 1;
  int64_t pipeline = 1;
  std::string pipeline_schedule = "1F1B";
  int64_t pipeline_microbatch_size = 1;

  void declare(Options& options);
  // Rejects a layout that does not fit this many ranks and experts.
  void check(int64_t ranks, int64_t num_experts) const;
};

// The groups of one layout. Expert parallelism borrows its ranks from the data dimension, and
// takes neighbours, which are the likeliest to share a machine.
struct Mesh {
  Mesh() = default;  // One process.
  Mesh(const World& world, const Degrees& degrees);

  Group data;             // Each has its own samples, and all hold the same dense weights.
  Group expert;           // Each holds other experts; between them they hold all.
  Group expert_replicas;  // All hold the same experts.
};

}  // namespace switchyard::parallel
