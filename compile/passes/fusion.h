// Groups scalarized nodes into kernels. A kernel loops over rows and, within a row, over columns.
// It can hold work per element, work per row, and reductions from the one to the other.
#pragma once

#include "compile/passes/loops.h"

namespace switchyard::compile {

// Every node of the graph once, in groups, in an order that they can run in.
std::vector<Group> fuse(const Graph& graph);

}  // namespace switchyard::compile
