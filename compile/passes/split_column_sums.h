#pragma once

#include "compile/ir/graph.h"

namespace switchyard::compile {

// A sum over all rows, such as the gradient of a norm's gain, cannot be part of a kernel whose
// threads share out the rows. This has that kernel add up short runs of rows, so that the terms are
// never stored and only the runs' sums are left to add. The graph must have been scalarized.
void split_column_sums(JointGraph& joint);

}  // namespace switchyard::compile
