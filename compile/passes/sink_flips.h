#pragma once

#include "compile/ir/graph.h"

namespace switchyard::compile {

// A flip reads its operand out of step, which would end a kernel. So where pointwise nodes compute
// that operand, they are repeated on their own operands flipped. This joins RoPE to the norm before
// it. The graph must have been scalarized.
void sink_flips(JointGraph& joint);

}  // namespace switchyard::compile
