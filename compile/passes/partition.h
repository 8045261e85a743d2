#pragma once

#include "compile/ir/graph.h"
#include "compile/region_options.h"

namespace switchyard::compile {

// Which of the tensors that the caller holds, and might write to, a forward may keep.
enum class Saving : uint8_t {
  kLikeEager,  // Only those that eager code keeps too.
  kAnything,   // Whichever take the least memory.
};

// The inputs and outputs, but for an input that the code writes to: that is saved as a copy.
std::vector<ValueId> held_by_caller(const JointGraph& joint);

struct Partition {
  Graph forward;
  Graph backward;
  std::vector<ValueId> saved;  // Made by the forward or given to it, and read by the backward.
};

// Splits a joint graph at the cheapest cut: what a saved value costs is its bytes, and what a
// repeated node costs depends on `recompute`. `resident` values, the parameters, are free to keep.
// `saving` limits only Mode::kFused, since the other modes ask to recompute from the inputs.
Partition partition(const JointGraph& joint, const std::vector<ValueId>& resident,
                    const Recompute& recompute, Saving saving, Bindings hints);

}  // namespace switchyard::compile
