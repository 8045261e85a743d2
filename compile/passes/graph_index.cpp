#include "compile/passes/graph_index.h"

namespace switchyard::compile {

bool calls(const Node& node, std::string_view name) {
  return node.op.schema().name() == name && node.write == Write::kNone;
}

const View& view_of(const Argument& argument) { return std::get<View>(argument.content); }

bool are_same_view(const Argument& a, const Argument& b) {
  return view_of(a).value == view_of(b).value && view_of(a).layout == view_of(b).layout;
}

Argument tensor_list(const std::vector<const Node*>& nodes, size_t argument) {
  Argument::List list{c10::TensorType::get(), {}};
  for (const Node* node : nodes) list.items.push_back(node->arguments[argument]);
  return {std::move(list)};
}

GraphIndex::GraphIndex(JointGraph& joint)
    : graph_(joint.graph), producers_(graph_.producers()), uses_(graph_.values.size()) {
  for (const ValueId id : joint.results()) ++uses_[id];
  for (const Node& node : graph_.nodes) {
    for (const ValueId id : node.reads()) ++uses_[id];
  }
}

Node* GraphIndex::producer(ValueId id) const {
  return id >= std::ssize(producers_) || producers_[id] < 0 ? nullptr
                                                            : &graph_.nodes[producers_[id]];
}

bool GraphIndex::sees_whole(const View& view) const {
  const Layout& whole = graph_.values[view.value].layout;
  return view.layout.is_contiguous() && whole.is_contiguous() &&
         product(view.layout.sizes) == product(whole.sizes);
}

std::vector<const Node*> GraphIndex::terms_of(const Node& node) const {
  if (!calls(node, "aten::add")) return {&node};
  const Value& sum = graph_.values[node.outputs[0]];
  const auto* alpha = std::get_if<c10::IValue>(&node.arguments[2].content);
  if (alpha == nullptr || !alpha->toScalar().equal(1) || !sum.layout.is_contiguous())
    return {&node};
  std::vector<const Node*> terms;
  for (size_t i = 0; i < 2; ++i) {
    const auto* view = std::get_if<View>(&node.arguments[i].content);
    const Node* term = view != nullptr ? producer(view->value) : nullptr;
    if (term == nullptr || uses_[view->value] > 1 || view->layout != sum.layout ||
        !sees_whole(*view) || graph_.values[view->value].dtype != sum.dtype ||
        term->in_backward != node.in_backward || term->serves != node.serves) {
      return {&node};
    }
    std::ranges::copy(terms_of(*term), std::back_inserter(terms));
  }
  return terms;
}

}  // namespace switchyard::compile
