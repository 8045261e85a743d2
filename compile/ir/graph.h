// The graph that a trace produces. It is functional: a value is a buffer, written once. Views are
// not nodes; each use of a value says through which sizes and strides it looks at it.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "compile/shapes/shape_env.h"
#include "nn/listener.h"

namespace switchyard::compile {

using at::Tensor;
using Tensors = std::vector<Tensor>;
using Sizes = std::vector<Expr>;
using ValueId = int;
inline constexpr ValueId kNoValue = -1;  // An undefined tensor.

at::DimVector eval(const Sizes& sizes, Bindings symbols);
Expr product(const Sizes& sizes);

// A tensor's dimensions, from the largest stride to the smallest.
at::DimVector memory_order(const Tensor& tensor);
// Whether its strides fall in this order, as far as they matter. It may have gaps and repeats.
bool follows_order(const Tensor& tensor, at::IntArrayRef order);

struct Layout {
  Sizes sizes;
  Sizes strides;
  Expr offset;

  static Layout contiguous(Sizes sizes);
  static Layout dense(Sizes sizes, at::IntArrayRef outermost_first);
  bool is_contiguous() const { return *this == contiguous(sizes); }
  void simplify(const ShapeEnv& env);
  bool operator==(const Layout&) const = default;
};

// The same elements, last first along these dimensions.
Layout reversed(Layout layout, std::span<const size_t> dims);

struct Value {
  // Where a generated kernel puts it: within another value, which no node makes or reads.
  struct Place {
    ValueId within;
    int64_t offset;
  };

  at::ScalarType dtype;
  at::Device device;
  Layout layout;
  std::optional<Place> place;

  Tensor allocate(Bindings symbols) const;
};

struct View {
  ValueId value = kNoValue;
  Layout layout;
};

// An operator's argument: a constant, a tensor, a dynamic number, or a list of these.
struct Argument {
  struct List {
    c10::TypePtr element_type;
    std::vector<Argument> items;
  };
  std::variant<c10::IValue, View, Expr, Real, List> content;

  // The argument as an operator takes it, with tensors supplied by the caller. So are sizes, if
  // `size` is given.
  c10::IValue build(Bindings symbols, c10::function_ref<Tensor(const View&)> tensor,
                    c10::function_ref<c10::SymInt(const Expr&)> size = nullptr) const;
  // Each calls `visit` on this argument, or on every item if it is a list.
  void for_each(c10::function_ref<void(const Argument&)> visit) const;
  void change_each(c10::function_ref<void(Argument&)> visit);
};

enum class Reduction : uint8_t { kNone, kSum, kMean, kMax, kMin };

// A node restated as scalar code, which is what lets it be fused.
struct Scalarized {
  Sizes shape;                             // What it loops over. A reduction's is its input's.
  std::vector<View> operands;              // Broadcast to `shape`.
  std::string code;                        // A C++ expression, with operand i written as `$i$`.
  Reduction reduction = Reduction::kNone;  // Over the last dimension.
  // Instead, each run of kRowsPerSum rows is added up, to one row of the result.
  bool sums_rows = false;
};
inline constexpr int64_t kRowsPerSum = 16;

// What a node does to its first argument.
enum class Write : uint8_t {
  kNone,
  kInPlace,  // As traced: it changes that view. Its output is the whole buffer afterwards.
  kToCopy,   // Once functionalised: it is given a copy, which becomes the output.
  kToPart,   // as_strided_scatter: the output is a copy with the second argument put into it.
};

// Where a module's hooks run. The module is whichever the call has at this place in its Contents.
struct HookSite {
  size_t module;
  nn::HookKind kind;
};

using OutputSet = std::set<size_t>;  // Indices into JointGraph::outputs.

struct Node {
  // If it is an `into` overload (kernels/matmul_parts.h), the first two arguments are left out.
  c10::OperatorHandle op;
  std::vector<Argument> arguments;
  std::vector<ValueId> outputs;
  Write write = Write::kNone;
  // It may have effects, so it is never dropped, repeated or moved past another such node.
  bool ordered = false;
  bool in_backward = false;
  bool checkpointed = false;  // The code asked for it to be repeated rather than saved.
  std::optional<HookSite> hooks;
  std::optional<Scalarized> scalarized;
  // In the backward: eager code runs it only if the loss uses one of these. Empty if it always
  // runs.
  OutputSet serves;

  std::vector<ValueId> reads() const;
};

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;  // Each after those it reads from.

  ValueId add_value(Value value);
  View whole(ValueId id) const { return {id, values[id].layout}; }
  // The index of each value's node, or -1 for an input.
  std::vector<int> producers() const;
  // Drops the nodes that contribute to none of `wanted`, taking `given` as already computed.
  void remove_dead_nodes(const std::vector<ValueId>& wanted,
                         const std::vector<ValueId>& given = {});

  // The operator and its arguments, exactly: nodes with the same text compute the same.
  std::string call_text(const Node& node) const;
  std::string str(const Node& node) const;
  std::string str() const;
};

// How a call makes one of the code's results. Results that share memory are views of one tensor,
// taken outside the graph, so that autograd follows a write to any of them.
struct Returned {
  enum class From : uint8_t { kNothing, kInput, kOutput };

  From from = From::kNothing;  // kNothing is an undefined tensor.
  size_t index = 0;
  bool detached = false;
  std::optional<Layout> view;  // Its offset counts from the first element of that tensor.

  bool operator==(const Returned&) const = default;
};

// A region's forward and backward in one graph.
struct JointGraph {
  Graph graph;
  std::vector<ValueId> inputs;
  // What the results are made from, and then the new content of each input that was written to.
  std::vector<View> outputs;
  std::vector<size_t> written_inputs;
  std::vector<Returned> returned;  // Per result of the code.
  std::vector<ValueId> tangents;   // Per output; kNoValue if it is not differentiable.
  std::vector<View> gradients;     // Per input; kNoValue if it gets none.
  std::vector<OutputSet> feeds;    // Per output, the others that are computed from it.

  std::vector<ValueId> given() const;    // Inputs and tangents.
  std::vector<ValueId> results() const;  // Outputs and gradients.
};

std::vector<ValueId> values_of(const std::vector<View>& views);
bool contains(const std::vector<ValueId>& ids, ValueId id);

}  // namespace switchyard::compile
