#pragma once

#include "parallel/degrees.h"
#include "parallel/sequence.h"
#include "parallel/world.h"

namespace switchyard::parallel {

// The groups of one layout. Ranks count through [pipeline, replicate, shard, context, tensor], the
// last fastest, so that those that talk most are the likeliest to share a machine. Expert
// parallelism takes runs of neighbours from the last three.
struct Mesh {
  Mesh() = default;  // One process.
  // All ranks call it, with degrees that have passed their check.
  Mesh(const World& world, const Degrees& degrees);
  // The same without a World. `connect` makes the group of some ranks, this one among them.
  using Connect = c10::function_ref<Group(const std::vector<int64_t>& members, Traffic)>;
  Mesh(Group everyone, const Degrees& degrees, Connect connect);

  Group all;
  Group data;  // Each has its own sequences.
  SequenceSplit sequence;
  Group expert;  // Each runs other experts; between them they run all.
  Group pipeline;

  // FSDP shards a parameter over all the ranks of one copy of the model that compute with it:
  Group whole_shards;   // one that is not otherwise split,
  Group matrix_shards;  // one that tensor parallelism splits,
  Group expert_shards;  // and experts.
  Group replicas;       // These hold the same shards,
  Group tied_replicas;  // and these the same of an embedding that both ends of a pipeline use.
};

}  // namespace switchyard::parallel
