#include "compile/passes/split_column_sums.h"

#include "compile/ir/op_traits.h"
#include "compile/passes/graph_index.h"
#include "compile/passes/scalarize.h"

namespace switchyard::compile {
namespace {

// A GPU's block keeps a row of sums in its registers.
constexpr int64_t kMostSummedColumns = 16384;

// Whether it adds up all dimensions but the last of a tensor that a kernel could make.
bool is_column_sum(const Node& node, const Graph& graph, const GraphIndex& index) {
  const Argument* dims = calls(node, "aten::sum") ? find_argument(node, "dim") : nullptr;
  if (dims == nullptr || find_argument(node, "dtype") != nullptr) return false;
  const View& terms = view_of(node.arguments[0]);
  const Sizes& sizes = terms.layout.sizes;
  const Node* producer = index.producer(terms.value);
  if (sizes.size() < 2 || producer == nullptr || !producer->scalarized ||
      producer->in_backward != node.in_backward || !index.sees_whole(terms)) {
    return false;
  }
  const int64_t columns = sizes.back().as_constant().value_or(0);
  const Value& result = graph.values[node.outputs[0]];
  return columns > 1 && columns <= kMostSummedColumns && register_type(result.dtype) == "float" &&
         !result.layout.sizes.empty() && result.layout.sizes.back() == columns &&
         product(result.layout.sizes) == columns &&
         std::ranges::none_of(std::get<c10::IValue>(dims->content).toIntVector(),
                              [&](int64_t d) { return d == -1 || d == std::ssize(sizes) - 1; }) &&
         product(sizes).range().high > static_cast<double>(kRowsPerSum * columns);
}

void split_sum(const Node& sum, Graph& graph, std::vector<Node>& nodes) {
  const View& terms = view_of(sum.arguments[0]);
  const Value result = graph.values[sum.outputs[0]];
  const Expr columns = terms.layout.sizes.back();
  const Expr rows = product({terms.layout.sizes.begin(), terms.layout.sizes.end() - 1});
  const auto add_floats = [&](const Sizes& sizes) {
    return graph.add_value({at::kFloat, result.device, Layout::contiguous(sizes)});
  };

  const ValueId runs = add_floats({floordiv(rows + (kRowsPerSum - 1), kRowsPerSum), columns});
  Node partial = sum;
  partial.outputs = {runs};
  partial.scalarized = {.shape = {rows, columns},
                        .operands = {{terms.value, Layout::contiguous({rows, columns})}},
                        .code = "float($0$)",
                        .sums_rows = true};
  nodes.push_back(std::move(partial));

  const ValueId floats = result.dtype == at::kFloat ? sum.outputs[0] : add_floats({columns});
  graph.values[floats].layout = Layout::contiguous({columns});
  Node total = sum;
  total.arguments = {{graph.whole(runs)},
                     {c10::IValue(std::vector<int64_t>{0})},
                     {c10::IValue(false)},
                     {c10::IValue()}};
  total.outputs = {floats};
  nodes.push_back(std::move(total));
  if (result.dtype == at::kFloat) return;

  Node rounding = sum;
  rounding.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_to_copy", "");
  rounding.arguments = {{graph.whole(floats)}};
  rounding.scalarized = {.shape = result.layout.sizes,
                         .operands = {{floats, Layout::contiguous(result.layout.sizes)}},
                         .code = rounded_to(result.dtype, "$0$")};
  nodes.push_back(std::move(rounding));
}

}  // namespace

void split_column_sums(JointGraph& joint) {
  const GraphIndex index(joint);
  std::vector<Node> nodes;
  for (const Node& node : joint.graph.nodes) {
    if (is_column_sum(node, joint.graph, index)) {
      split_sum(node, joint.graph, nodes);
    } else {
      nodes.push_back(node);
    }
  }
  joint.graph.nodes = std::move(nodes);
}

}  // namespace switchyard::compile
