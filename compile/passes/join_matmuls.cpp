#include "compile/passes/join_matmuls.h"

#include <fmt/format.h>

#include <ranges>

#include "compile/passes/graph_index.h"
#include "compile/passes/scalarize.h"
#include "kernels/joined_matmul.h"

namespace switchyard::compile {
namespace {

using Matmuls = std::vector<const Node*>;

// A view of a contiguous matrix of `width` columns, once its rows are `pitch` apart. Nothing if a
// dimension runs on from one row into the next.
std::optional<Layout> with_pitch(Layout layout, int64_t width, int64_t pitch) {
  const auto offset = layout.offset.as_constant();
  if (!offset) return std::nullopt;
  int64_t last_column = *offset % width;
  layout.offset = *offset / width * pitch + last_column;
  for (size_t d = 0; d < layout.sizes.size(); ++d) {
    Expr& stride = layout.strides[d];
    if (const Expr rows = floordiv(stride, width); rows * width == stride) {
      stride = rows * pitch;
    } else {
      last_column += ((layout.sizes[d] - 1) * stride).as_constant().value_or(width);
    }
  }
  return last_column < width ? std::optional(layout) : std::nullopt;
}

class MatmulJoiner {
 public:
  explicit MatmulJoiner(JointGraph& joint) : graph_(joint.graph), index_(joint) {}

  void run() {
    std::map<std::string, Matmuls> by_input;
    for (const Node& node : graph_.nodes) {
      if (node.in_backward || !calls(node, "switchyard::mm") || !is_joinable(node)) continue;
      const Node input{.op = node.op, .arguments = {node.arguments[0]}};
      by_input[fmt::format("{} {}", node.checkpointed, graph_.call_text(input))].push_back(&node);
    }
    for (const auto& [input, matmuls] : by_input) {
      if (matmuls.size() > 1) join_columns(matmuls);
    }
    // From the end, so that the largest sum is found first.
    for (Node& node : std::views::reverse(graph_.nodes)) {
      if (node.in_backward && calls(node, "aten::add")) join_terms(node);
    }
    std::vector<Node> nodes;
    for (Node& node : graph_.nodes) {
      std::ranges::move(before_[&node], std::back_inserter(nodes));
      nodes.push_back(std::move(node));
    }
    graph_.nodes = std::move(nodes);
  }

 private:
  // A CPU gains nothing: it has no launches to save, and its matmuls add as they go.
  bool is_joinable(const Node& node) const {
    if (!calls(node, "switchyard::mm") && !calls(node, "switchyard::grouped_mm")) return false;
    const Value& result = graph_.values[node.outputs[0]];
    const View& weight = view_of(node.arguments[1]);
    return node.op.schema().overload_name().empty() && !result.device.is_cpu() &&
           result.dtype == at::kBFloat16 && index_.producer(weight.value) == nullptr &&
           product(weight.layout.sizes).as_constant() > 0 && !joined_.contains(&node);
  }

  // In the order of their weights, which is that of a flat buffer.
  static Matmuls in_order(Matmuls matmuls) {
    std::ranges::stable_sort(matmuls, {},
                             [](const Node* node) { return view_of(node->arguments[1]).value; });
    return matmuls;
  }

  static int64_t weight_size(const Node& matmul, int dim) {
    return view_of(matmul.arguments[1]).layout.sizes.end()[dim].as_constant().value_or(0);
  }

  static int64_t total_size(const Matmuls& matmuls, int dim) {
    int64_t total = 0;
    for (const Node* node : matmuls) total += weight_size(*node, dim);
    return total;
  }

  static Node copy_like(Node like, const View& from, ValueId to) {
    like.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::clone", "");
    like.arguments = {{from}, {c10::IValue()}};
    like.outputs = {to};
    return like;
  }

  // Each old result becomes a copy of its columns, which only operators still read: generated
  // kernels take any strides.
  void join_columns(const Matmuls& given) {
    const Matmuls matmuls = in_order(given);
    const int64_t pitch = total_size(matmuls, -1);
    Node joined = *given[0];
    Value result = graph_.values[joined.outputs[0]];
    const Expr rows = result.layout.sizes[0];
    result.layout = Layout::contiguous({rows, pitch});
    const ValueId whole = graph_.add_value(result);
    joined.op = kernels::joined_mm_operator();
    joined.arguments = {tensor_list({given[0]}, 0), tensor_list(matmuls, 1), {c10::IValue()}};
    joined.outputs = {whole};
    before_[given[0]].push_back(std::move(joined));

    for (int64_t first = 0; const Node* matmul : matmuls) {
      const ValueId old = matmul->outputs[0];
      const int64_t width = weight_size(*matmul, -1);
      const View columns{whole, {{rows, width}, {pitch, 1}, first}};
      *index_.producer(old) = copy_like(*matmul, columns, old);
      redirect(old, columns, [](const Node& reader) { return has_formula(reader); });
      first += width;
    }
  }

  void join_terms(Node& sum) {
    const Matmuls terms = index_.terms_of(sum);
    const auto fits = [&](const Node* node) {
      // An operand that is a part of another sum's joined operand already has its place.
      return is_joinable(*node) && go_together(*node, *terms[0]) &&
             !graph_.values[view_of(node->arguments[0]).value].place;
    };
    if (terms.size() < 2 || !std::ranges::all_of(terms, fits)) return;
    const Matmuls matmuls = in_order(terms);
    const int64_t pitch = total_size(matmuls, -2);
    Value result = graph_.values[matmuls[0]->outputs[0]];
    const Expr rows = result.layout.sizes[0];
    // An operand that no kernel makes is really copied, which must cost less than the sums did.
    Matmuls copied = matmuls;
    std::erase_if(copied, [&](const Node* node) {
      const View& operand = view_of(node->arguments[0]);
      const Node* producer = index_.producer(operand.value);
      return producer != nullptr && has_formula(*producer) && index_.sees_whole(operand);
    });
    if (total_size(copied, -2) > (std::ssize(matmuls) - 1) * weight_size(*matmuls[0], -1)) return;

    graph_.values[sum.outputs[0]].layout = result.layout;
    result.layout = Layout::contiguous({rows, pitch});
    const ValueId whole = graph_.add_value(result);
    Argument::List parts{c10::TensorType::get(), {}};
    for (int64_t first = 0; const Node* matmul : matmuls) {
      const View operand = view_of(matmul->arguments[0]);
      const int64_t width = weight_size(*matmul, -2);
      const View part = graph_.whole(graph_.add_value(
          {result.dtype, result.device, {{rows, width}, {pitch, 1}, 0}, {{whole, first}}}));
      parts.items.push_back({part});
      joined_.insert(matmul);
      before_[first_in_backward_after(operand.value)].push_back(
          copy_like(*matmul, operand, part.value));
      // The weights' gradients read the part too, so that the operand itself is never stored.
      redirect(operand.value, part, [&](const Node& reader) {
        return index_.sees_whole(operand) && reader.in_backward && reader.serves == sum.serves &&
               (calls(reader, "switchyard::mm") || calls(reader, "switchyard::grouped_outer")) &&
               std::ranges::count(matmuls, &reader) == 0;
      });
      first += width;
    }
    sum.op = kernels::joined_mm_operator();
    sum.arguments = {
        {parts},
        tensor_list(matmuls, 1),
        matmuls[0]->arguments.size() > 2 ? matmuls[0]->arguments[2] : Argument{c10::IValue()}};
  }

  bool go_together(const Node& matmul, const Node& first) const {
    return matmul.op == first.op &&
           graph_.values[matmul.outputs[0]].layout == graph_.values[first.outputs[0]].layout &&
           (matmul.arguments.size() == 2 || are_same_view(matmul.arguments[2], first.arguments[2]));
  }

  const Node* first_in_backward_after(ValueId id) const {
    const Node* producer = index_.producer(id);
    const Node* node = producer != nullptr ? producer + 1 : graph_.nodes.data();
    while (!node->in_backward) ++node;
    return node;
  }

  // Has those of the matrix's readers that are `wanted`, and can, read it from `columns` instead.
  void redirect(ValueId matrix, const View& columns, c10::function_ref<bool(const Node&)> wanted) {
    const int64_t width = columns.layout.sizes[1].eval({});
    const int64_t pitch = columns.layout.strides[0].eval({});
    for (Node& node : graph_.nodes) {
      if (node.write != Write::kNone || !contains(node.reads(), matrix) || !wanted(node)) continue;
      for (Argument& argument : node.arguments) {
        auto* view = std::get_if<View>(&argument.content);
        if (view == nullptr || view->value != matrix) continue;
        if (const auto layout = with_pitch(view->layout, width, pitch)) {
          *view = {columns.value, *layout};
          view->layout.offset = layout->offset + columns.layout.offset;
        }
      }
    }
  }

  Graph& graph_;
  GraphIndex index_;
  std::map<const Node*, std::vector<Node>> before_;  // New nodes, by the one that they precede.
  std::set<const Node*> joined_;
};

}  // namespace

void join_matmuls(JointGraph& joint) {
  MatmulJoiner(joint).run();
  joint.graph.remove_dead_nodes(joint.results());
}

}  // namespace switchyard::compile
