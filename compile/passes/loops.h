// The loop that a kernel's nodes share. Their shapes may differ by reshaping: [T, 128] and
// [B, S, 2, 64] both run in the latter, and a reduction over the 128 makes its last two the
// columns.
#pragma once

#include "compile/ir/graph.h"

namespace switchyard::compile {

// One operator, or the nodes of one kernel in the order they run.
using Group = std::vector<int>;

struct Loop {
  Sizes sizes;  // None is 1, unless it is the only one.
  // How many of them count rows. Nothing if all the work is per element.
  std::optional<size_t> row_dims;
};

// Whether a scalarized node has one element in each row.
bool is_per_row(const Node& node);

// The coarsest sizes that both split into, without any 1. The one with fewer elements covers only
// the first of them.
std::optional<Sizes> common_split(const Sizes& a, const Sizes& b);
// Nothing if the group's scalarized nodes cannot share a loop.
std::optional<Loop> common_loop(const Graph& graph, const Group& group);

// The stride of an operand, or of a node's result, along each size of a loop that its own split
// into. It is 0 along those that are left over.
Sizes strides_along(const Sizes& loop, const Layout& operand);
Sizes result_strides(const Sizes& loop, const Node& node, const Graph& graph);

}  // namespace switchyard::compile
