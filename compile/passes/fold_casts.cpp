#include "compile/passes/fold_casts.h"

#include "compile/ir/op_traits.h"
#include "compile/passes/graph_index.h"

namespace switchyard::compile {
namespace {

class CastFolder {
 public:
  CastFolder(JointGraph& joint, std::vector<ValueId> writable)
      : graph_(joint.graph),
        index_(joint),
        gradients_(values_of(joint.gradients)),
        writable_(std::move(writable)) {}

  void run() {
    std::set<const Node*> folded;
    for (const Node& node : graph_.nodes) {
      if (converts(node, at::kBFloat16, at::kFloat)) {
        // Any other result keeps the rounding that eager code gives it.
        if (contains(gradients_, node.outputs[0]) && fold_into_result(node)) folded.insert(&node);
        fold_into_operands(node);
      } else if (converts(node, at::kFloat, at::kBFloat16) && fold_into_result(node)) {
        folded.insert(&node);
      }
    }
    std::vector<Node> kept;
    for (Node& node : graph_.nodes) {
      if (!folded.contains(&node)) kept.push_back(std::move(node));
    }
    graph_.nodes = std::move(kept);
  }

 private:
  // Whether it changes the dtype, and leaves each element in its place.
  bool converts(const Node& node, at::ScalarType from, at::ScalarType to) const {
    if (!calls(node, "aten::_to_copy")) return false;
    const View& operand = view_of(node.arguments[0]);
    const Value& source = graph_.values[operand.value];
    const Value& result = graph_.values[node.outputs[0]];
    return source.dtype == from && result.dtype == to && source.device == result.device &&
           operand.layout == result.layout &&
           product(source.layout.sizes) == product(result.layout.sizes);
  }

  bool fold_into_result(const Node& cast) {
    const ValueId source = view_of(cast.arguments[0]).value;
    Node* producer = index_.producer(source);
    if (producer == nullptr || index_.uses(source) > 1 || producer->outputs[0] != source ||
        producer->in_backward != cast.in_backward || producer->serves != cast.serves) {
      return false;
    }
    const auto into = overload_into(*producer);
    if (!into) return false;
    producer->op = *into;
    producer->outputs = cast.outputs;
    graph_.values[cast.outputs[0]].layout = graph_.values[source].layout;
    return true;
  }

  // A copy that anything else reads exists anyway, and is left alone.
  void fold_into_operands(const Node& cast) {
    const ValueId source = view_of(cast.arguments[0]).value;
    std::vector<std::pair<Node*, View*>> operands;
    for (Node& node : graph_.nodes) {
      if (!calls(node, "switchyard::mm")) continue;
      if (node.in_backward && contains(writable_, source)) continue;
      for (Argument& argument : node.arguments) {
        View& view = std::get<View>(argument.content);
        if (view.value == cast.outputs[0]) operands.emplace_back(&node, &view);
      }
    }
    if (std::ssize(operands) < index_.uses(cast.outputs[0])) return;
    for (const auto& [node, view] : operands) {
      view->value = source;
      if (const auto into = overload_into(*node)) node->op = *into;
    }
  }

  Graph& graph_;
  GraphIndex index_;
  std::vector<ValueId> gradients_;
  std::vector<ValueId> writable_;
};

}  // namespace

void fold_casts(JointGraph& joint, const std::vector<ValueId>& writable) {
  CastFolder(joint, writable).run();
  joint.graph.remove_dead_nodes(joint.results());
}

}  // namespace switchyard::compile
