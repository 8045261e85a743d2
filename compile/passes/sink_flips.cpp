#include "compile/passes/sink_flips.h"

#include "compile/passes/graph_index.h"
#include "compile/passes/loops.h"

namespace switchyard::compile {
namespace {

// Bounds the arithmetic that is done twice.
constexpr size_t kMostRepeatedNodes = 12;

// Works on one flip. All layouts here have that flip's shape.
class FlipSinker {
 public:
  FlipSinker(Graph& graph, const GraphIndex& index, const Node& flip)
      : graph_(graph), index_(index), flip_(flip), shape_(flip.scalarized->shape) {
    const Sizes& strides = flip.scalarized->operands[0].layout.strides;
    for (size_t d = 0; d < shape_.size(); ++d) {
      if (shape_[d] != 1 && strides[d].range().low < 0) dims_.push_back(d);
    }
  }

  // The flip's new operand. The nodes that make it are appended to `nodes`.
  View sink(std::vector<Node>& nodes) {
    const View& operand = flip_.scalarized->operands[0];
    View result = flipped({operand.value, reversed(operand.layout, dims_)});
    std::ranges::move(repeated_, std::back_inserter(nodes));
    return result;
  }

 private:
  View flipped(const View& view) {
    const Node* producer = index_.producer(view.value);
    const auto varies = [&](size_t d) { return view.layout.strides[d] != 0; };
    if (std::ranges::none_of(dims_, varies) || !can_repeat(producer, view.layout))
      return {view.value, reversed(view.layout, dims_)};
    if (!copies_.contains(view.value)) {
      Value value = graph_.values[view.value];
      value.layout = Layout::contiguous(shape_);
      value.place.reset();
      Node copy = *producer;
      copy.outputs = {graph_.add_value(std::move(value))};
      copies_[view.value] = copy.outputs[0];
      Scalarized& work = *copy.scalarized;
      work.shape = shape_;
      for (View& operand : work.operands) {
        operand = flipped(
            {operand.value, {shape_, strides_in_shape(operand.layout), operand.layout.offset}});
      }
      repeated_.push_back(std::move(copy));
    }
    return graph_.whole(copies_[view.value]);
  }

  // Whether it is pointwise, and `seen` follows its result element by element.
  bool can_repeat(const Node* node, const Layout& seen) const {
    if (node == nullptr || !node->scalarized || node->scalarized->reduction != Reduction::kNone ||
        node->in_backward != flip_.in_backward || node->serves != flip_.serves ||
        copies_.size() >= kMostRepeatedNodes) {
      return false;
    }
    const Sizes& own = node->scalarized->shape;
    const std::optional<Sizes> loop = common_split(shape_, own);
    return loop && loop == common_split(shape_, {}) && product(own) == product(shape_) &&
           seen.offset == 0 && strides_along(*loop, seen) == result_strides(*loop, *node, graph_);
  }

  // strides_along(), for a shape that may have sizes of 1.
  Sizes strides_in_shape(const Layout& layout) const {
    Sizes loop = shape_;
    std::erase(loop, Expr(1));
    Sizes strides = strides_along(loop, layout);
    for (ptrdiff_t d = 0; d < std::ssize(shape_); ++d) {
      if (shape_[d] == 1) strides.insert(strides.begin() + d, 0);
    }
    return strides;
  }

  Graph& graph_;
  const GraphIndex& index_;
  const Node& flip_;
  const Sizes& shape_;
  std::vector<size_t> dims_;
  std::map<ValueId, ValueId> copies_;
  std::vector<Node> repeated_;
};

}  // namespace

void sink_flips(JointGraph& joint) {
  const GraphIndex index(joint);
  std::vector<Node> nodes;
  for (const Node& node : joint.graph.nodes) {
    Node kept = node;
    if (calls(node, "aten::flip") && node.scalarized && !node.scalarized->operands.empty())
      kept.scalarized->operands[0] = FlipSinker(joint.graph, index, node).sink(nodes);
    nodes.push_back(std::move(kept));
  }
  joint.graph.nodes = std::move(nodes);
}

}  // namespace switchyard::compile
