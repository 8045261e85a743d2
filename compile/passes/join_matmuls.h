#pragma once

#include "compile/ir/graph.h"

namespace switchyard::compile {

// On a GPU, makes one matmul of the dense projections of one input, such as queries, keys and
// values, and one of the sum of their input's gradients, for experts too. The kernels that make the
// latter's operands write them side by side.
void join_matmuls(JointGraph& joint);

}  // namespace switchyard::compile
