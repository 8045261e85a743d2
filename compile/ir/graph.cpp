#include "compile/ir/graph.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <ranges>

namespace switchyard::compile {
namespace {

at::DimVector first_to_last(size_t rank) {
  at::DimVector order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

std::string str(const Sizes& sizes) {
  std::string text;
  for (const Expr& size : sizes) text += (text.empty() ? "" : ", ") + size.str();
  return "[" + text + "]";
}

std::string str(const Argument& argument, const Graph& graph) {
  if (const auto* view = std::get_if<View>(&argument.content)) {
    const auto& [sizes, strides, offset] = view->layout;
    if (view->layout == graph.values[view->value].layout) return fmt::format("v{}", view->value);
    return fmt::format("v{}{{{} by {} at {}}}", view->value, str(sizes), str(strides),
                       offset.str());
  }
  if (const auto* size = std::get_if<Expr>(&argument.content)) return size->str();
  if (const auto* real = std::get_if<Real>(&argument.content)) return real->str();
  if (const auto* list = std::get_if<Argument::List>(&argument.content)) {
    std::string text;
    for (const Argument& item : list->items) text += (text.empty() ? "" : ", ") + str(item, graph);
    return "[" + text + "]";
  }
  const auto& constant = std::get<c10::IValue>(argument.content);
  if (!constant.isTensor()) return c10::str(constant);
  return constant.toTensor().defined() ? c10::str(c10::IValue(constant.toTensor().item())) : "None";
}

}  // namespace

at::DimVector eval(const Sizes& sizes, Bindings symbols) {
  at::DimVector numbers;
  for (const Expr& size : sizes) numbers.push_back(size.eval(symbols));
  return numbers;
}

Expr product(const Sizes& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Expr(1), std::multiplies());
}

at::DimVector memory_order(const Tensor& tensor) {
  at::DimVector order = first_to_last(tensor.dim());
  if (!follows_order(tensor, order)) {
    std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return tensor.strides()[d]; });
  }
  return order;
}

bool follows_order(const Tensor& tensor, at::IntArrayRef order) {
  if (std::ssize(order) != tensor.dim()) return false;
  const at::IntArrayRef sizes = tensor.sizes();
  const at::IntArrayRef strides = tensor.strides();
  int64_t outer = INT64_MAX;
  for (const int64_t d : order) {
    if (sizes[d] == 1 || strides[d] == 0) continue;
    if (std::exchange(outer, strides[d]) < strides[d]) return tensor.numel() == 0;
  }
  return true;
}

Layout Layout::contiguous(Sizes sizes) {
  const at::DimVector order = first_to_last(sizes.size());
  return dense(std::move(sizes), order);
}

Layout Layout::dense(Sizes sizes, at::IntArrayRef outermost_first) {
  Sizes strides(sizes.size());
  Expr step = 1;
  // Plain products: LibTorch's max(size, 1) would keep later views from simplifying.
  for (const int64_t d : std::views::reverse(outermost_first)) {
    strides[d] = std::exchange(step, step * sizes[d]);
  }
  return {std::move(sizes), std::move(strides), 0};
}

void Layout::simplify(const ShapeEnv& env) {
  for (Expr& size : sizes) size = env.simplify(size);
  for (Expr& stride : strides) stride = env.simplify(stride);
  offset = env.simplify(offset);
}

Layout reversed(Layout layout, std::span<const size_t> dims) {
  auto& [sizes, strides, offset] = layout;
  for (const size_t d : dims) {
    offset = offset + (sizes[d] - 1) * strides[d];
    strides[d] = strides[d] * -1;
  }
  return layout;
}

Tensor Value::allocate(Bindings symbols) const {
  return at::empty_strided(eval(layout.sizes, symbols), eval(layout.strides, symbols),
                           at::TensorOptions(dtype).device(device));
}

c10::IValue Argument::build(Bindings symbols, c10::function_ref<Tensor(const View&)> tensor,
                            c10::function_ref<c10::SymInt(const Expr&)> size) const {
  if (const auto* constant = std::get_if<c10::IValue>(&content)) return *constant;
  if (const auto* view = std::get_if<View>(&content)) return tensor(*view);
  if (const auto* expr = std::get_if<Expr>(&content))
    return size ? size(*expr) : expr->eval(symbols);
  if (const auto* real = std::get_if<Real>(&content)) return real->eval(symbols);
  const auto& [element_type, items] = std::get<List>(content);
  std::vector<c10::IValue> built;
  built.reserve(items.size());
  for (const Argument& item : items) built.push_back(item.build(symbols, tensor, size));
  // Kernels that take plain integers accept a list of sizes only if its type says so.
  const bool plain = element_type->kind() == c10::TypeKind::SymIntType &&
                     std::ranges::all_of(built, [](const c10::IValue& v) { return v.isInt(); });
  c10::impl::GenericList list(plain ? c10::IntType::get() : element_type);
  for (c10::IValue& item : built) list.push_back(std::move(item));
  return list;
}

void Argument::for_each(c10::function_ref<void(const Argument&)> visit) const {
  const auto* list = std::get_if<List>(&content);
  if (list == nullptr) return visit(*this);
  for (const Argument& item : list->items) item.for_each(visit);
}

void Argument::change_each(c10::function_ref<void(Argument&)> visit) {
  auto* list = std::get_if<List>(&content);
  if (list == nullptr) return visit(*this);
  for (Argument& item : list->items) item.change_each(visit);
}

std::vector<ValueId> Node::reads() const {
  if (scalarized) return values_of(scalarized->operands);
  std::vector<ValueId> all;
  for (const Argument& argument : arguments) {
    argument.for_each([&](const Argument& item) {
      if (const auto* view = std::get_if<View>(&item.content)) all.push_back(view->value);
    });
  }
  return all;
}

ValueId Graph::add_value(Value value) {
  values.push_back(std::move(value));
  return static_cast<ValueId>(values.size()) - 1;
}

std::vector<int> Graph::producers() const {
  std::vector<int> producer(values.size(), -1);
  for (size_t n = 0; n < nodes.size(); ++n) {
    for (const ValueId output : nodes[n].outputs) {
      if (output != kNoValue) producer[output] = static_cast<int>(n);
    }
  }
  return producer;
}

void Graph::remove_dead_nodes(const std::vector<ValueId>& wanted,
                              const std::vector<ValueId>& given) {
  std::vector<bool> needed(values.size());
  const auto need = [&](const std::vector<ValueId>& ids) {
    for (const ValueId id : ids) needed[id] = !contains(given, id);
  };
  need(wanted);
  std::vector<Node> live;
  for (Node& node : std::views::reverse(nodes)) {
    const auto is_needed = [&](ValueId id) { return id != kNoValue && needed[id]; };
    if (!node.ordered && std::ranges::none_of(node.outputs, is_needed)) continue;
    need(node.reads());
    live.push_back(std::move(node));
  }
  std::ranges::reverse(live);
  nodes = std::move(live);
}

std::string Graph::call_text(const Node& node) const {
  std::vector<std::string> arguments;
  arguments.reserve(node.arguments.size());
  for (const Argument& argument : node.arguments)
    arguments.push_back(compile::str(argument, *this));
  return fmt::format("{}({})", c10::toString(node.op.operator_name()), fmt::join(arguments, ", "));
}

std::string Graph::str(const Node& node) const {
  std::string text;
  for (const ValueId id : node.outputs) {
    if (id == kNoValue) continue;
    text += fmt::format("v{}: {}{} ", id, c10::toString(values[id].dtype),
                        compile::str(values[id].layout.sizes));
  }
  return text + (text.empty() ? "" : "= ") + call_text(node);
}

std::string Graph::str() const {
  std::string text;
  for (const Node& node : nodes) {
    text += fmt::format("  {}{}{}\n", str(node), node.in_backward ? "  backward" : "",
                        node.scalarized ? "  scalar" : "");
  }
  return text;
}

std::vector<ValueId> JointGraph::given() const {
  std::vector<ValueId> ids = inputs;
  ids.insert(ids.end(), tangents.begin(), tangents.end());
  std::erase(ids, kNoValue);
  return ids;
}

std::vector<ValueId> JointGraph::results() const {
  std::vector<ValueId> ids = values_of(outputs);
  std::ranges::copy(values_of(gradients), std::back_inserter(ids));
  return ids;
}

bool contains(const std::vector<ValueId>& ids, ValueId id) {
  return std::ranges::find(ids, id) != ids.end();
}

std::vector<ValueId> values_of(const std::vector<View>& views) {
  std::vector<ValueId> ids;
  for (const View& view : views) {
    if (view.value != kNoValue) ids.push_back(view.value);
  }
  return ids;
}

}  // namespace switchyard::compile
