#include "parallel/mesh_shape.h"

namespace switchyard::parallel {

std::vector<int64_t> GroupShape::members_with(int64_t rank) const {
  const int64_t first = rank - rank / stride % size * stride;
  std::vector<int64_t> members(size);
  for (int64_t i = 0; i < size; ++i) members[i] = first + i * stride;
  return members;
}

int64_t GroupShape::ranks_on_node(int64_t ranks_per_node) const {
  return std::clamp<int64_t>(ranks_per_node / stride, 1, size);
}

MeshShape::MeshShape(const Degrees& degrees, int64_t ranks) {
  const int64_t per_sequence = degrees.context * degrees.tensor;
  const int64_t per_stage = ranks / degrees.pipeline;
  const int64_t per_copy = per_stage / degrees.replicate;
  const auto shards_beyond = [&](int64_t degree) {
    return GroupShape{per_copy / degree, degree, Traffic::kBackground};
  };
  all = {ranks, 1};
  data = {per_stage / per_sequence, per_sequence};
  tensor = {degrees.tensor, 1};
  context = {degrees.context, degrees.tensor};
  expert = {degrees.expert, 1};
  pipeline = {degrees.pipeline, per_stage};
  whole_shards = shards_beyond(1);
  matrix_shards = shards_beyond(degrees.tensor);
  expert_shards = shards_beyond(degrees.expert);
  replicas = {degrees.replicate, per_copy, Traffic::kBackground};
}

}  // namespace switchyard::parallel
