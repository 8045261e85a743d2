#pragma once

#include "compile/ir/graph.h"

namespace switchyard::compile {

// Lets a matmul convert as it goes, in place of a copy in another dtype: a 16-bit operand that was
// widened for it, a float32 result that is then narrowed, and a gradient that its parameter wants
// in float32. That gradient is then never rounded to 16 bits. The backward is not made to read any
// of `writable`, the tensors that the caller may write to after the forward.
void fold_casts(JointGraph& joint, const std::vector<ValueId>& writable);

}  // namespace switchyard::compile
