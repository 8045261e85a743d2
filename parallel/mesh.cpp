#include "parallel/mesh.h"

namespace switchyard::parallel {

Mesh::Mesh(const World& world, const Degrees& degrees) : all(world.all()) {
  const int64_t rank = world.rank();
  // The `size` ranks, `stride` apart, that differ from this one in a single coordinate.
  const auto along = [&](int64_t size, int64_t stride, Traffic traffic = Traffic::kUrgent) {
    return size == 1 ? Group() : world.split(rank - rank / stride % size * stride, traffic);
  };
  const int64_t per_sequence = degrees.context * degrees.tensor;
  const int64_t per_stage = world.size() / degrees.pipeline;
  const int64_t per_copy = per_stage / degrees.replicate;

  sequence = {Axis(along(degrees.tensor, 1)), Axis(along(degrees.context, degrees.tensor))};
  data = along(per_stage / per_sequence, per_sequence);
  expert = along(degrees.expert, 1);
  pipeline = along(degrees.pipeline, per_stage);

  whole_shards = along(per_copy, 1, Traffic::kBackground);
  const auto shards_beyond = [&](int64_t degree) {
    return degree == 1 ? whole_shards : along(per_copy / degree, degree, Traffic::kBackground);
  };
  matrix_shards = shards_beyond(degrees.tensor);
  expert_shards = shards_beyond(degrees.expert);
  replicas = along(degrees.replicate, per_copy, Traffic::kBackground);

  const bool is_an_end = pipeline.rank() == 0 || pipeline.rank() == pipeline.size() - 1;
  tied_replicas = pipeline.size() == 1
                      ? replicas
                      : world.split(is_an_end ? rank % per_copy : rank, Traffic::kBackground);
}

}  // namespace switchyard::parallel
