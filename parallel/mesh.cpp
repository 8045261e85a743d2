#include "parallel/mesh.h"

#include "parallel/mesh_shape.h"

namespace switchyard::parallel {

Mesh::Mesh(const World& world, const Degrees& degrees)
    : Mesh(world.all(), degrees, [&](const std::vector<int64_t>& members, Traffic traffic) {
        return world.split(members.front(), traffic);
      }) {}

Mesh::Mesh(Group everyone, const Degrees& degrees, Connect connect) : all(std::move(everyone)) {
  const int64_t rank = all.rank();
  const MeshShape shape(degrees, all.size());
  const auto form = [&](const GroupShape& group) {
    return group.size == 1 ? Group() : connect(group.members_with(rank), group.traffic);
  };
  const auto form_shards = [&](const GroupShape& group) {
    return group == shape.whole_shards ? whole_shards : form(group);
  };
  sequence = {Axis(form(shape.tensor)), Axis(form(shape.context))};
  data = form(shape.data);
  expert = form(shape.expert);
  pipeline = form(shape.pipeline);
  whole_shards = form(shape.whole_shards);
  matrix_shards = form_shards(shape.matrix_shards);
  expert_shards = form_shards(shape.expert_shards);
  tied_replicas = replicas = form(shape.replicas);
  if (degrees.pipeline == 1) return;

  const std::vector<int64_t> stages = shape.pipeline.members_with(rank);
  std::vector<int64_t> tied{rank};
  if (rank == stages.front() || rank == stages.back()) {
    tied = shape.replicas.members_with(stages.front());
    std::ranges::copy(shape.replicas.members_with(stages.back()), std::back_inserter(tied));
  }
  tied_replicas = connect(tied, shape.replicas.traffic);
}

}  // namespace switchyard::parallel
