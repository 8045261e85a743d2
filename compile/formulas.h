#pragma once

#include "compile/graph.h"

namespace switchyard::compile {

// Gives each pointwise operator and row reduction that generated code can run its scalar form.
void scalarize(Graph& graph);

// The C++ type that a kernel holds values of `dtype` in; 16-bit floats are held as float.
std::string_view register_type(at::ScalarType dtype);
// `code` at the precision of `dtype`. Eager code rounds after every operator, so fused code must.
std::string rounded_to(at::ScalarType dtype, const std::string& code);

}  // namespace switchyard::compile
