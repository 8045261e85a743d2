// Result sizes of ATen operators when an argument has a dynamic size. LibTorch's own Meta kernels
// mostly throw on symbols, or fix them silently.
#pragma once

#include "compile/graph.h"

namespace switchyard::compile {

// Both return nothing for an operator that has no rule.
std::optional<std::vector<Sizes>> result_sizes(const Node& node, ShapeEnv& env);
std::optional<std::vector<Layout>> view_layouts(const Node& node, ShapeEnv& env);

// For an in-place operator that broadcasts its operands to `self`.
void guard_operands_fit_target(const Node& node, ShapeEnv& env);

// "add" for aten::add and aten::add_; empty outside ATen.
std::string_view aten_name(const c10::OperatorHandle& op);

// The argument that the schema calls `name`, or null if there is none or it is None.
const Argument* find_argument(const Node& node, std::string_view name);

}  // namespace switchyard::compile
