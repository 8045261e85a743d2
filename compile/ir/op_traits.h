// What the compiler knows of an operator besides its sizes and its formula.
#pragma once

#include "compile/ir/graph.h"

namespace switchyard::compile {

// "add" for aten::add and aten::add_; empty outside ATen.
std::string_view aten_name(const c10::OperatorHandle& op);

// The argument that the schema calls `name`, or null if there is none or it is None.
const Argument* find_argument(const Node& node, std::string_view name);

bool writes_to(const c10::Argument& formal);

// aten::squeeze for aten::squeeze_, and so on. Nothing for any other kind of operator.
std::optional<c10::OperatorHandle> out_of_place_view(const c10::OperatorHandle& op);

// Whether running it twice, or not at all, could be noticed. That is assumed of every operator
// outside ATen, such as a collective, unless it was defined with at::Tag::pt2_compliant_tag.
bool has_effects(const c10::OperatorHandle& op);

// Whether its result is better kept than computed again. See kernels/cost.h.
bool is_costly(const c10::OperatorHandle& op);

// A node's running time, roughly, in multiply-adds.
double estimate_work(const Node& node, const Graph& graph, Bindings symbols);

// The overload that writes the node's result to given memory; see kernels/matmul_parts.h.
std::optional<c10::OperatorHandle> overload_into(const Node& node);

}  // namespace switchyard::compile
