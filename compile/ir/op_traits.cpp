#include "compile/ir/op_traits.h"

#include "kernels/cost.h"

namespace switchyard::compile {
namespace {

// The time to bring one element through memory, and to compute one in a loop that runs anyway.
constexpr double kWorkPerAccess = 16;
constexpr double kWorkPerFusedElement = 4;

}  // namespace

std::string_view aten_name(const c10::OperatorHandle& op) {
  std::string_view name = op.schema().name();
  if (!name.starts_with("aten::")) return {};
  name.remove_prefix(6);
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return name;
}

const Argument* find_argument(const Node& node, std::string_view name) {
  const auto index = node.op.schema().argumentIndexWithName(name);
  if (!index) return nullptr;
  const Argument& argument = node.arguments[*index];
  const auto* constant = std::get_if<c10::IValue>(&argument.content);
  const bool absent =
      constant && (constant->isNone() || (constant->isTensor() && !constant->toTensor().defined()));
  return absent ? nullptr : &argument;
}

bool writes_to(const c10::Argument& formal) {
  return formal.alias_info() != nullptr && formal.alias_info()->isWrite();
}

std::optional<c10::OperatorHandle> out_of_place_view(const c10::OperatorHandle& op) {
  if (!op.hasTag(at::Tag::inplace_view)) return std::nullopt;
  // Some, such as transpose_, lack the overload name that their twin has.
  for (const std::string& overload : {op.schema().overload_name(), std::string("int")}) {
    const auto twin =
        c10::Dispatcher::singleton().findSchema({"aten::" + std::string(aten_name(op)), overload});
    if (twin && twin->schema().arguments()[0].alias_info() != nullptr) return twin;
  }
  return std::nullopt;
}

std::optional<c10::OperatorHandle> overload_into(const Node& node) {
  const std::string& overload = node.op.schema().overload_name();
  if (node.write != Write::kNone || !(overload.empty() || overload == "into")) return {};
  return c10::Dispatcher::singleton().findSchema({node.op.schema().name(), "into"});
}

bool has_effects(const c10::OperatorHandle& op) {
  return op.schema().returns().empty() ||
         (aten_name(op).empty() && !op.hasTag(at::Tag::pt2_compliant_tag));
}

bool is_costly(const c10::OperatorHandle& op) {
  return kernels::cost_of(op.schema().name()) != kernels::Cost::kCheap;
}

double estimate_work(const Node& node, const Graph& graph, Bindings symbols) {
  const auto number = [&](const Expr& size) {
    return std::abs(static_cast<double>(size.eval(symbols)));
  };
  if (node.scalarized) return kWorkPerFusedElement * number(product(node.scalarized->shape));
  double elements = 0;
  for (const ValueId id : node.outputs) {
    if (id != kNoValue) elements += number(product(graph.values[id].layout.sizes));
  }
  double per_element = 2 * kWorkPerAccess;
  for (const Argument& argument : node.arguments) {
    const auto* list = std::get_if<Argument::List>(&argument.content);
    const auto* view = std::get_if<View>(list && !list->items.empty() ? &list->items[0].content
                                                                      : &argument.content);
    if (!is_costly(node.op) || view == nullptr || view->layout.sizes.size() < 2) continue;
    const Sizes& sizes = view->layout.sizes;
    per_element += kernels::cost_of(node.op.schema().name()) == kernels::Cost::kAttention
                       ? 2 * number(sizes[sizes.size() - 2])
                       : number(sizes.back());
    break;
  }
  return elements * per_element;
}

}  // namespace switchyard::compile
