// Result sizes of operators when an argument has a dynamic size. LibTorch's own Meta kernels mostly
// throw on symbols, or fix them silently.
#pragma once

#include "compile/call.h"

namespace switchyard::compile {

// The sizes of each tensor that a call returns.
using ShapeRule = std::function<std::vector<Sizes>(const Call&)>;

// Lets regions trace `op`, such as "mine::fold", which then needs no Meta kernel and is not run
// while tracing. Its results have `types`, or else the type of its first tensor. For an ATen
// operator the rule only gives the sizes, and replaces ours if we have one.
void register_shape_rule(const std::string& op, ShapeRule sizes,
                         std::vector<at::ScalarType> types = {});

struct UserRule {
  ShapeRule sizes;
  std::vector<at::ScalarType> types;
};
std::optional<UserRule> find_user_rule(const c10::OperatorHandle& op);

// Both return nothing for an operator that has no rule.
std::optional<std::vector<Sizes>> result_sizes(const Node& node, ShapeEnv& env);
std::optional<std::vector<Layout>> view_layouts(const Node& node, ShapeEnv& env);

// For an in-place operator that broadcasts its operands to `self`.
void guard_operands_fit_target(const Node& node, ShapeEnv& env);

}  // namespace switchyard::compile
