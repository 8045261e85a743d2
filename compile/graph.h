// The graph that a trace produces. It is functional: a value is a buffer, written once. Views are
// not nodes; each use of a value says through which sizes and strides it looks at it.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compile/symbolic.h"

namespace switchyard::compile {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<Expr>;
using ValueId = int;
inline constexpr ValueId kNoValue = -1;  // An undefined tensor.

at::DimVector eval(const Sizes& sizes, Bindings symbols);
Expr product(const Sizes& sizes);

struct Layout {
  Sizes sizes;
  Sizes strides;
  Expr offset;

  static Layout contiguous(Sizes sizes);
  // Dense, with its dimensions in the memory order of `example`.
  static Layout ordered_like(Sizes sizes, const Tensor& example);
  bool operator==(const Layout&) const = default;
};

struct Value {
  at::ScalarType dtype;
  at::Device device;
  Layout layout;

  Tensor allocate(Bindings symbols) const;
};

struct View {
  ValueId value = kNoValue;
  Layout layout;
};

// An operator's argument: a constant, a tensor, a dynamic size, or a list of these.
struct Argument {
  struct List {
    c10::TypePtr element_type;
    std::vector<Argument> items;
  };
  std::variant<c10::IValue, View, Expr, List> content;

  // The argument as an operator takes it, with tensors and sizes supplied by the caller.
  c10::IValue build(c10::function_ref<Tensor(const View&)> tensor,
                    c10::function_ref<c10::SymInt(const Expr&)> size) const;
};

enum class Reduction : uint8_t { kNone, kSum, kMean, kMax, kMin };

// A node restated as scalar code, which is what lets it be fused.
struct Scalarized {
  Sizes shape;                             // What it loops over. A reduction's is its input's.
  std::vector<View> operands;              // Broadcast to `shape`.
  std::string code;                        // A C++ expression, with operand i written as `$i$`.
  Reduction reduction = Reduction::kNone;  // Over the last dimension.
};

struct Node {
  c10::OperatorHandle op;
  std::vector<Argument> arguments;
  std::vector<ValueId> outputs;
  // `op` writes to its first argument. It is given a copy, which becomes the output.
  bool writes_to_copy = false;
  // It may have effects, so it is never dropped, repeated or moved past another such node.
  bool ordered = false;
  std::optional<Scalarized> scalarized;

  std::vector<ValueId> reads() const;
};

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;  // Each after those it reads from.

  // The index of each value's node, or -1 for an input.
  std::vector<int> producers() const;
  // Drops the nodes that contribute to none of `wanted`, taking `given` as already computed.
  void remove_dead_nodes(const std::vector<ValueId>& wanted,
                         const std::vector<ValueId>& given = {});
  std::string str() const;
};

// A region's forward and backward in one graph.
struct JointGraph {
  Graph graph;
  size_t forward_nodes = 0;
  std::vector<ValueId> inputs;
  std::vector<View> outputs;
  std::vector<ValueId> tangents;  // Per output; kNoValue if it is not differentiable.
  std::vector<View> gradients;    // Per input; kNoValue if it gets none.
};

std::vector<ValueId> values_of(const std::vector<View>& views);

}  // namespace switchyard::compile
