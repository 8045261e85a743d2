#pragma once

#include "compile/graph.h"

namespace switchyard::compile {

struct Partition {
  Graph forward;
  Graph backward;
  std::vector<ValueId> saved;  // Made by the forward or given to it, and read by the backward.
};

// Splits a joint graph so that the fewest bytes pass from forward to backward. Pointwise work is
// repeated in the backward wherever that saves memory, since fused it costs next to nothing.
// `resident` values, the parameters, are free to keep.
Partition partition(const JointGraph& joint, const std::vector<ValueId>& resident, Bindings hints);

}  // namespace switchyard::compile
