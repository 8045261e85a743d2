#include "compile/graph.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <numeric>
#include <ranges>

namespace switchyard::compile {
namespace {

Layout dense(Sizes sizes, const std::vector<size_t>& innermost_first) {
  Sizes strides(sizes.size());
  Expr step = 1;
  // Plain products: LibTorch's max(size, 1) would keep later views from simplifying.
  for (const size_t d : innermost_first) strides[d] = std::exchange(step, step * sizes[d]);
  return {std::move(sizes), std::move(strides), 0};
}

std::vector<size_t> last_to_first(size_t rank) {
  std::vector<size_t> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

void collect_reads(const Argument& argument, std::vector<ValueId>& reads) {
  if (const auto* view = std::get_if<View>(&argument.content)) reads.push_back(view->value);
  if (const auto* list = std::get_if<Argument::List>(&argument.content)) {
    for (const Argument& item : list->items) collect_reads(item, reads);
  }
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
  if (const auto* list = std::get_if<Argument::List>(&argument.content)) {
    std::string text;
    for (const Argument& item : list->items) text += (text.empty() ? "" : ", ") + str(item, graph);
    return "[" + text + "]";
  }
  const auto& constant = std::get<c10::IValue>(argument.content);
  if (!constant.isTensor()) return c10::str(constant);
  return constant.toTensor().defined() ? c10::str(constant.toTensor().item()) : "None";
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

Layout Layout::contiguous(Sizes sizes) {
  const std::vector<size_t> order = last_to_first(sizes.size());
  return dense(std::move(sizes), order);
}

Layout Layout::ordered_like(Sizes sizes, const Tensor& example) {
  std::vector<size_t> order = last_to_first(sizes.size());
  if (!example.is_contiguous()) {
    std::ranges::stable_sort(order, {}, [&](size_t d) { return example.strides()[d]; });
  }
  return dense(std::move(sizes), order);
}

Tensor Value::allocate(Bindings symbols) const {
  return at::empty_strided(eval(layout.sizes, symbols), eval(layout.strides, symbols),
                           at::TensorOptions(dtype).device(device));
}

c10::IValue Argument::build(c10::function_ref<Tensor(const View&)> tensor,
                            c10::function_ref<c10::SymInt(const Expr&)> size) const {
  if (const auto* constant = std::get_if<c10::IValue>(&content)) return *constant;
  if (const auto* view = std::get_if<View>(&content)) return tensor(*view);
  if (const auto* expr = std::get_if<Expr>(&content)) return size(*expr);
  const auto& [element_type, items] = std::get<List>(content);
  std::vector<c10::IValue> built;
  built.reserve(items.size());
  for (const Argument& item : items) built.push_back(item.build(tensor, size));
  // Kernels that take plain integers accept a list of sizes only if its type says so.
  const bool plain = element_type->kind() == c10::TypeKind::SymIntType &&
                     std::ranges::all_of(built, [](const c10::IValue& v) { return v.isInt(); });
  c10::impl::GenericList list(plain ? c10::IntType::get() : element_type);
  for (c10::IValue& item : built) list.push_back(std::move(item));
  return list;
}

std::vector<ValueId> Node::reads() const {
  if (scalarized) return values_of(scalarized->operands);
  std::vector<ValueId> all;
  for (const Argument& argument : arguments) collect_reads(argument, all);
  return all;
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
    for (const ValueId id : ids) needed[id] = std::ranges::count(given, id) == 0;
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

std::string Graph::str() const {
  std::string text;
  for (const Node& node : nodes) {
    text += "  ";
    for (const ValueId id : node.outputs) {
      if (id == kNoValue) continue;
      text += fmt::format("v{}: {}{} ", id, c10::toString(values[id].dtype),
                          compile::str(values[id].layout.sizes));
    }
    std::vector<std::string> arguments;
    arguments.reserve(node.arguments.size());
    for (const Argument& argument : node.arguments)
      arguments.push_back(compile::str(argument, *this));
    text += fmt::format("= {}({}){}\n", node.op.schema().name(), fmt::join(arguments, ", "),
                        node.scalarized ? "  fused" : "");
  }
  return text;
}

std::vector<ValueId> values_of(const std::vector<View>& views) {
  std::vector<ValueId> ids;
  for (const View& view : views) {
    if (view.value != kNoValue) ids.push_back(view.value);
  }
  return ids;
}

}  // namespace switchyard::compile
