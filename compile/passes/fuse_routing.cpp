#include "compile/passes/fuse_routing.h"

#include "compile/passes/graph_index.h"
#include "kernels/cpu/simd_dtypes.h"
#include "kernels/routed_matmul.h"

namespace switchyard::compile {
namespace {

class RoutingFuser {
 public:
  explicit RoutingFuser(JointGraph& joint) : graph_(joint.graph), index_(joint) {}

  void run() {
    for (Node& node : graph_.nodes) {
      if (calls(node, "switchyard::sum_rows") && is_for_simd(node)) fuse_sum(node);
    }
    for (Node& node : graph_.nodes) {
      if (calls(node, "switchyard::grouped_mm") && is_for_simd(node)) fuse_gather(node);
      if (calls(node, "switchyard::grouped_outer") && is_for_simd(node)) fuse_gathers(node);
    }
  }

 private:
  static void replace(Node& node, const char* name, std::vector<Argument> arguments) {
    node.op = kernels::find_routed_operator(name);
    node.arguments = std::move(arguments);
  }

  // Elsewhere each matmul would gather for itself, which is more work.
  bool is_for_simd(const Node& node) const {
    const Value& result = graph_.values[node.outputs[0]];
    return result.device.is_cpu() && kernels::suits_simd(result.dtype);
  }

  // The node that makes just what `argument` sees, if there is one.
  const Node* maker(const Argument& argument) const {
    const View& view = view_of(argument);
    return view.layout == graph_.values[view.value].layout ? index_.producer(view.value) : nullptr;
  }

  void fuse_sum(Node& node) const {
    const View& rows = view_of(node.arguments[0]);
    const Node* sum = maker(node.arguments[0]);
    if (sum == nullptr || index_.uses(rows.value) > 1) return;
    const std::vector<const Node*> terms = index_.terms_of(*sum);
    for (const Node* term : terms) {
      if (!calls(*term, "switchyard::grouped_mm") ||
          graph_.values[term->outputs[0]].layout != rows.layout ||
          !are_same_view(term->arguments[2], terms[0]->arguments[2])) {
        return;
      }
    }
    replace(node, "switchyard::combined_mm",
            {tensor_list(terms, 0), tensor_list(terms, 1), terms[0]->arguments[2],
             node.arguments[1], node.arguments[2]});
  }

  // The operand before it was gathered and its rows, or else itself and None.
  std::vector<Argument> ungathered(const Argument& operand) const {
    const Node* gather = maker(operand);
    if (gather != nullptr && calls(*gather, "switchyard::gather_rows")) return gather->arguments;
    return {operand, {c10::IValue()}};
  }

  void fuse_gather(Node& node) const {
    const std::vector<Argument> x = ungathered(node.arguments[0]);
    if (are_same_view(x[0], node.arguments[0])) return;
    replace(node, "switchyard::routed_mm", {x[0], x[1], node.arguments[1], node.arguments[2]});
  }

  void fuse_gathers(Node& node) const {
    const std::vector<Argument> a = ungathered(node.arguments[0]);
    const std::vector<Argument> b = ungathered(node.arguments[1]);
    if (are_same_view(a[0], node.arguments[0]) && are_same_view(b[0], node.arguments[1])) return;
    replace(node, "switchyard::routed_outer", {a[0], a[1], b[0], b[1], node.arguments[2]});
  }

  Graph& graph_;
  GraphIndex index_;
};

}  // namespace

void fuse_routing(JointGraph& joint) {
  RoutingFuser(joint).run();
  joint.graph.remove_dead_nodes(joint.results());
}

}  // namespace switchyard::compile
