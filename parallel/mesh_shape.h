// Which ranks form each group of a layout. It needs no running job, so the planner reads it too.
#pragma once

#include "parallel/degrees.h"
#include "parallel/world.h"

namespace switchyard::parallel {

// Groups of `size` ranks that lie `stride` apart.
struct GroupShape {
  int64_t size = 1;
  int64_t stride = 1;
  Traffic traffic = Traffic::kUrgent;

  std::vector<int64_t> members_with(int64_t rank) const;
  // How many of a group's ranks share a machine.
  int64_t ranks_on_node(int64_t ranks_per_node) const;
  bool operator==(const GroupShape&) const = default;
};

// Its members are those of Mesh, which explains them.
struct MeshShape {
  MeshShape(const Degrees& degrees, int64_t ranks);

  GroupShape all;
  GroupShape data;
  GroupShape tensor;
  GroupShape context;
  GroupShape expert;
  GroupShape pipeline;
  GroupShape whole_shards;
  GroupShape matrix_shards;
  GroupShape expert_shards;
  GroupShape replicas;
};

}  // namespace switchyard::parallel
