// Rewrites of a joint graph, before it is partitioned.
#pragma once

#include "compile/passes/partition.h"

namespace switchyard::compile {

// Turns each write into an operator on a copy and, for part of a buffer, a scatter back into it.
void functionalize(JointGraph& joint);
void remove_dead_work(JointGraph& joint);
// Merges nodes that compute the same, within the forward and within the backward.
void remove_repeated_work(JointGraph& joint);

// All of them in order, checking the graph after each. With `fuse`, it is scalarized too. Each
// pass's result is appended to `log`, if there is one.
void run_passes(JointGraph& joint, Bindings hints, bool fuse, Saving saving, std::string* log);

}  // namespace switchyard::compile
