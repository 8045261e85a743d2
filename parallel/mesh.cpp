#include "parallel/mesh.h"

#include "base/error.h"

namespace switchyard::parallel {

void Degrees::declare(Options& options) {
  options
      .add("data_parallel_replicate_degree", replicate,
           "Copies of the model, each with its own samples.")
      .at_least(1)
      .at_most(INT_MAX);
  options
      .add("data_parallel_shard_degree", shard,
           "Data-parallel ranks within a copy; -1 takes the ranks that are left. They replicate "
           "dense weights too.")
      .at_least(-1)
      .at_most(INT_MAX);
  options
      .add("expert_parallel_degree", expert,
           "Ranks that split the experts, borrowed from the shard degree.")
      .at_least(1);
  options.add("tensor_parallel_degree", tensor, "Ranks that split each matrix.").only_default();
  options.add("context_parallel_degree", context, "Ranks that split each sequence.").only_default();
  options.add("pipeline_parallel_degree", pipeline, "Ranks that split the layers.").only_default();
  options.add("pipeline_parallel_schedule", pipeline_schedule, "The order of a pipeline's passes.")
      .only_default();
  options
      .add("pipeline_parallel_microbatch_size", pipeline_microbatch_size,
           "Sequences per pipeline pass.")
      .only_default();
}

void Degrees::check(int64_t ranks, int64_t num_experts) const {
  require(ranks % replicate == 0,
          "parallelism.data_parallel_replicate_degree = {} does not divide the number of ranks, {}",
          replicate, ranks);
  const int64_t left = ranks / replicate;
  require(shard == -1 || shard == left,
          "parallelism.data_parallel_shard_degree = {} with {} replicas does not fit the number of "
          "ranks, {}; use {} or -1",
          shard, replicate, ranks, left);
  std::vector<int64_t> possible;
  for (int64_t degree = 1; degree <= left; ++degree) {
    if (left % degree == 0 && num_experts % degree == 0) possible.push_back(degree);
  }
  require(num_experts % expert == 0,
          "parallelism.expert_parallel_degree = {} cannot split num_experts = {} evenly; on these "
          "ranks it can be {}",
          expert, num_experts, fmt::join(possible, " or "));
  require(left % expert == 0,
          "parallelism.expert_parallel_degree = {} needs a multiple of {} ranks, but the job has "
          "{}; choose {}, or start more with `switchyard launch --nproc-per-node N`",
          expert, expert * replicate, ranks, fmt::join(possible, " or "));
}

Mesh::Mesh(const World& world, const Degrees& degrees)
    : data(world.all()),
      expert(world.split(world.rank() / degrees.expert)),
      expert_replicas(world.split(world.rank() % degrees.expert)) {}

}  // namespace switchyard::parallel
