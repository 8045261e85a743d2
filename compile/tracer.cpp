#include "compile/tracer.h"

#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include "compile/decompositions.h"
#include "compile/formulas.h"
#include "compile/shape_rules.h"

namespace switchyard::compile {
namespace {

using c10::IValue;
using torch::jit::Stack;

thread_local Tracer* active = nullptr;

void trace_operator(const c10::OperatorHandle& op, Stack* stack) {
  TORCH_CHECK(active, op.schema().name(), " was given a tensor that escaped from a region's trace");
  try {
    active->record(op, *stack);
  } catch (const FixedDimensionError& error) {
    throw FixedDimensionError(fmt::format("in {}, {}", op.schema().name(), error.what()));
  }
}

// Rebuilds an operator's results with each tensor replaced.
Stack map_tensors(const Stack& results, const std::function<Tensor(const Tensor&)>& replace) {
  Stack mapped;
  for (const IValue& result : results) {
    if (result.isTensorList()) {
      Tensors list = result.toTensorVector();
      std::ranges::transform(list, list.begin(), replace);
      mapped.emplace_back(list);
    } else if (result.isTensor()) {
      mapped.emplace_back(replace(result.toTensor()));
    } else {
      throw Untraceable("it reads a tensor's value on the host");
    }
  }
  return mapped;
}

Tensors tensors_in(const Stack& results) {
  Tensors all;
  map_tensors(results, [&](const Tensor& tensor) { return all.emplace_back(tensor); });
  return all;
}

// Both apply `change` to every expression within.
void map_exprs(Layout& layout, const std::function<void(Expr&)>& change) {
  std::ranges::for_each(layout.sizes, change);
  std::ranges::for_each(layout.strides, change);
  change(layout.offset);
}

void map_exprs(Argument& argument, const std::function<void(Expr&)>& change) {
  if (auto* view = std::get_if<View>(&argument.content)) map_exprs(view->layout, change);
  if (auto* size = std::get_if<Expr>(&argument.content)) change(*size);
  if (auto* list = std::get_if<Argument::List>(&argument.content)) {
    for (Argument& item : list->items) map_exprs(item, change);
  }
}

std::optional<Expr> first_dynamic_size(const Node& node) {
  std::optional<Expr> found;
  const auto look = [&](const Expr& size) {
    if (!found && !size.as_constant()) found = size;
    return 0;
  };
  for (const Argument& argument : node.arguments) {
    argument.build(
        [&](const View& view) {
          std::ranges::for_each(view.layout.sizes, look);
          return Tensor();
        },
        look);
  }
  return found;
}

bool depends_on_data(const Node& node, const Graph& graph) {
  if (aten_name(node.op) == "index") {  // Only a mask makes its size depend on data.
    return std::ranges::any_of(node.reads(), [&](ValueId id) {
      return graph.values[id].dtype == at::kBool || graph.values[id].dtype == at::kByte;
    });
  }
  return node.op.hasTag(at::Tag::data_dependent_output) ||
         node.op.hasTag(at::Tag::dynamic_output_shape);
}

bool is_composite(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  const auto has = [&](Key key) { return op.hasKernelForDispatchKey(key); };
  return has(Key::CompositeImplicitAutograd) && !has(Key::CPU) &&
         !has(Key::CompositeExplicitAutograd) && !has(Key::CompositeExplicitAutogradNonFunctional);
}

bool writes_to(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

void redirect_to_meta(const c10::FunctionSchema& schema, Stack& stack) {
  if (const auto index = schema.argumentIndexWithName("device"))
    stack[*index] = at::Device(at::kMeta);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, Fake, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&trace_operator>());
}

Tracer::Tracer(std::shared_ptr<ShapeEnv> env) : env_(std::move(env)) {
  TORCH_INTERNAL_ASSERT(active == nullptr, "traces do not nest");
  active = this;
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  // A device's own autograd thread would not see this tracer.
  state.set_multithreading_enabled(false);
  // After a write, autograd would redo a view as as_strided, whose derivative tests every size.
  state.set_view_replay_enabled(true);
}

Tracer::~Tracer() {
  active = nullptr;
  c10::AutogradState::set_tls_state(outer_state_);
}

Tracer* Tracer::current() { return active; }

Tensor Tracer::wrap(std::shared_ptr<TracedStorage> storage, Layout layout) const {
  const Value& value = joint_.graph.values[storage->value];
  return at::detail::make_tensor<TracedTensor>(std::move(storage), std::move(layout),
                                               c10::scalarTypeToTypeMeta(value.dtype), value.device,
                                               env_);
}

Tensor Tracer::new_tensor(Value value) {
  std::vector<Value>& values = joint_.graph.values;
  values.push_back(std::move(value));
  return wrap(std::make_shared<TracedStorage>(static_cast<ValueId>(values.size()) - 1),
              values.back().layout);
}

Tensor Tracer::add_input(const Tensor& real, Sizes sizes, bool requires_grad) {
  Tensor input;
  if (real.defined()) {
    input = new_tensor({real.scalar_type(), real.device(), Layout::contiguous(std::move(sizes))});
    input.set_requires_grad(requires_grad);
    stand_in(input).shared()->is_input = true;
  }
  joint_.inputs.push_back(view_of(input).value);
  return inputs_.emplace_back(input);
}

void Tracer::add_captured_input(const Tensor& real) {
  if (!real.is_contiguous()) throw Untraceable("a captured tensor is not contiguous");
  captured_[real.unsafeGetTensorImpl()] =
      add_input(real, Sizes(real.sizes().begin(), real.sizes().end()), false);
  inputs_.back() = real;  // Autograd sees the real tensor, so that is the one to ask it about.
}

const TracedTensor& Tracer::stand_in(const Tensor& tensor) const {
  const auto captured = captured_.find(tensor.unsafeGetTensorImpl());
  const TracedTensor* traced =
      TracedTensor::of(captured == captured_.end() ? tensor : captured->second);
  if (traced == nullptr || traced->env() != env_) {
    throw Untraceable(c10::str("it uses a tensor of shape ", tensor.sym_sizes(),
                               " that is not an argument, a parameter or a declared capture"));
  }
  return *traced;
}

View Tracer::view_of(const Tensor& tensor) const {
  if (!tensor.defined()) return {};
  const TracedTensor& traced = stand_in(tensor);
  View view{traced.shared()->value, traced.traced_layout()};
  map_exprs(view.layout, [&](Expr& expr) { expr = env_->simplify(expr); });
  return view;
}

Argument Tracer::to_argument(const IValue& value) const {
  if (value.isTensor() && value.toTensor().defined()) {
    const bool is_literal = value.toTensor().unsafeGetTensorImpl()->is_wrapped_number() &&
                            TracedTensor::of(value.toTensor()) == nullptr;
    return is_literal ? Argument{value} : Argument{view_of(value.toTensor())};
  }
  if (value.isSymInt()) return {to_expr(value.toSymInt())};
  if (!value.isList()) return {value};
  Argument::List list{value.toList().elementType(), {}};
  for (const IValue& item : value.toListRef()) list.items.push_back(to_argument(item));
  return value.isIntList() ? Argument{value} : Argument{std::move(list)};
}

void Tracer::record(const c10::OperatorHandle& op, Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::FunctionSchema& schema = op.schema();
  const std::vector<c10::Argument>& formals = schema.arguments();
  // Autograd's dispatch normally takes these apart, but code may be running below it.
  if (is_composite(op)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, stack);
  }
  const Stack arguments = torch::jit::pop(stack, formals.size());
  if (Tensor result = decompose(op, arguments); result.defined()) {
    stack.emplace_back(std::move(result));
    return;
  }

  const c10::impl::ExcludeDispatchKeyGuard untraced(kTraceKey);
  const std::string_view name = aten_name(op);
  Node node{.op = op,
            .ordered = name.empty() || schema.returns().empty() ||
                       op.hasTag(at::Tag::nondeterministic_seeded)};
  for (const IValue& argument : arguments) node.arguments.push_back(to_argument(argument));
  if (depends_on_data(node, joint_.graph)) {
    throw Untraceable(schema.name() + " makes sizes or control flow depend on a tensor's values");
  }

  if (schema.is_mutable()) {
    if (!writes_to(formals[0]) || !arguments[0].isTensor() || op.hasTag(at::Tag::inplace_view) ||
        std::ranges::count_if(formals, writes_to) > 1 || schema.returns().size() > 1) {
      throw Untraceable(schema.name() + " changes a tensor in a way that is not supported");
    }
    record_write(std::move(node), arguments[0].toTensor());
    if (!schema.returns().empty()) stack.push_back(arguments[0]);
  } else if (name == "_unsafe_view" || (!formals.empty() && formals[0].alias_info() != nullptr)) {
    const Tensors views = record_view(node, arguments[0].toTensor());
    const bool is_list = schema.returns()[0].type()->kind() == c10::TypeKind::ListType;
    stack.push_back(is_list ? IValue(views) : IValue(views[0]));
  } else {
    std::ranges::move(record_call(std::move(node)), std::back_inserter(stack));
  }
}

Tensors Tracer::record_view(const Node& node, const Tensor& base) const {
  std::optional<std::vector<Layout>> layouts = view_layouts(node, *env_);
  if (layouts) {
    run_example(node, at::kMeta);  // For LibTorch's checks of the arguments.
  } else {
    layouts.emplace();
    for (const Tensor& meta : tensors_in(run_on_symbols(node))) {
      if (meta.dtype() != base.dtype() || meta.is_conj() || meta.is_neg()) {
        throw Untraceable(node.op.schema().name() + " reinterprets a tensor's elements");
      }
      layouts->push_back(layout_of(meta));
    }
  }
  Tensors views;
  for (Layout& layout : *layouts) views.push_back(wrap(stand_in(base).shared(), std::move(layout)));
  return views;
}

// The write happens to a copy, and the target's storage then stands for the result.
void Tracer::record_write(Node node, const Tensor& target) {
  TracedStorage& storage = *stand_in(target).shared();
  if (storage.is_input) throw Untraceable(node.op.schema().name() + " writes to an input");
  if (has_formula(node)) guard_operands_fit_target(node, *env_);  // Fused code takes that on trust.
  run_example(node, target.device());

  const View part = view_of(target);
  const View whole =
      view_of(wrap(stand_in(target).shared(), joint_.graph.values[part.value].layout));
  const auto add_value = [&](Layout layout) {
    return view_of(new_tensor({target.scalar_type(), target.device(), std::move(layout)}));
  };
  const bool is_whole = part.layout == whole.layout;
  const View written = add_value(is_whole ? whole.layout : Layout::contiguous(part.layout.sizes));
  node.writes_to_copy = true;
  node.outputs = {written.value};
  joint_.graph.nodes.push_back(std::move(node));
  storage.value = written.value;
  if (is_whole) return;

  const auto list = [](const Sizes& sizes) {
    Argument::List items{c10::SymIntType::get(), {}};
    for (const Expr& size : sizes) items.items.push_back({size});
    return Argument{std::move(items)};
  };
  storage.value = add_value(whole.layout).value;
  joint_.graph.nodes.push_back(
      {.op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::as_strided_scatter", ""),
       .arguments = {{whole},
                     {written},
                     list(part.layout.sizes),
                     list(part.layout.strides),
                     {part.layout.offset}},
       .outputs = {storage.value}});
}

Stack Tracer::record_call(Node node) {
  const at::Device device = result_device(node);
  const Stack examples = run_example(node, device);
  const bool dynamic = first_dynamic_size(node).has_value();
  const std::vector<Sizes> sizes = dynamic ? symbolic_result_sizes(node) : std::vector<Sizes>();

  Stack results = map_tensors(examples, [&](const Tensor& example) {
    const size_t index = node.outputs.size();
    node.outputs.push_back(kNoValue);
    if (!example.defined()) return Tensor();
    Sizes shape = dynamic ? sizes.at(index) : Sizes(example.sizes().begin(), example.sizes().end());
    TORCH_INTERNAL_ASSERT(example.sizes() == at::IntArrayRef(eval(shape, env_->hints())),
                          "the shape rule of ", node.op.schema().name(), " is wrong");
    Layout layout = Layout::ordered_like(std::move(shape), example);
    if (aten_name(node.op).ends_with("empty_strided"))
      layout = layout_of(run_on_symbols(node)[0].toTensor());
    Tensor result = new_tensor({example.scalar_type(), device, std::move(layout)});
    node.outputs.back() = view_of(result).value;
    return result;
  });
  joint_.graph.nodes.push_back(std::move(node));
  return results;
}

std::vector<Sizes> Tracer::symbolic_result_sizes(const Node& node) const {
  if (auto sizes = result_sizes(node, *env_)) return *sizes;
  if (!aten_name(node.op).empty()) {
    env_->fix(first_dynamic_size(node).value_or(0), "the lack of a shape rule");
  }
  std::vector<Sizes> sizes;  // Other operators bring a symbolic Meta kernel.
  for (const Tensor& meta : tensors_in(run_on_symbols(node))) {
    sizes.push_back(meta.defined() ? layout_of(meta).sizes : Sizes());
  }
  return sizes;
}

Stack Tracer::run_on_symbols(const Node& node) const {
  Stack stack;
  for (const Argument& argument : node.arguments) {
    stack.push_back(argument.build(
        [&](const View& view) {
          return make_meta(view.layout, joint_.graph.values[view.value].dtype, env_);
        },
        [&](const Expr& size) { return to_sym_int(size, env_); }));
  }
  redirect_to_meta(node.op.schema(), stack);
  if (aten_name(node.op) == "_unsafe_view") {
    return {stack[0].toTensor().view_symint(stack[1].toSymIntVector())};
  }
  node.op.callBoxed(stack);
  return stack;
}

// Runs the operator at the sizes of this call, which checks its arguments and shows its results'
// types and memory order. Meta tensors do that for nothing; where they cannot, zeros do.
Stack Tracer::run_example(const Node& node, at::Device device) const {
  const Bindings hints = env_->hints();
  const auto run = [&](bool on_meta) {
    const auto example = [&](const View& view) {
      Value value = joint_.graph.values[view.value];
      if (on_meta) value.device = at::kMeta;
      const Tensor buffer = on_meta ? value.allocate(hints) : value.allocate(hints).zero_();
      const auto& [sizes, strides, offset] = view.layout;
      return buffer.as_strided(eval(sizes, hints), eval(strides, hints), offset.eval(hints));
    };
    Stack stack;
    for (const Argument& argument : node.arguments) {
      stack.push_back(argument.build(example, [&](const Expr& size) { return size.eval(hints); }));
    }
    if (on_meta) redirect_to_meta(node.op.schema(), stack);
    node.op.callBoxed(stack);
    return stack;
  };
  try {
    return run(true);
  } catch (const c10::Error&) {
    if (device.is_meta() || aten_name(node.op).empty()) throw;  // Others may have effects.
  }
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const auto restore =
      c10::make_scope_exit([&, state = generator.get_state()] { generator.set_state(state); });
  return run(false);
}

at::Device Tracer::result_device(const Node& node) const {
  if (const Argument* given = find_argument(node, "device")) {
    return std::get<IValue>(given->content).toDevice();
  }
  for (const ValueId id : node.reads()) {
    if (!joint_.graph.values[id].device.is_cpu()) return joint_.graph.values[id].device;
  }
  return at::kCPU;
}

JointGraph Tracer::finish(Tensors outputs) {
  Tensors roots;
  Tensors tangents;
  for (Tensor& output : outputs) {
    joint_.outputs.push_back(view_of(output));
    joint_.tangents.push_back(kNoValue);
    if (!output.defined() || !output.requires_grad() || !at::GradMode::is_enabled()) continue;
    tangents.push_back(new_tensor({output.scalar_type(), output.device(),
                                   Layout::contiguous(joint_.outputs.back().layout.sizes)}));
    joint_.tangents.back() = view_of(tangents.back()).value;
    roots.push_back(std::move(output));
  }
  joint_.forward_nodes = joint_.graph.nodes.size();

  const auto is_trained = [](const Tensor& input) {
    return input.defined() && input.requires_grad();
  };
  Tensors trained;
  std::ranges::copy_if(inputs_, std::back_inserter(trained), is_trained);
  Tensors gradients(trained.size());
  if (!roots.empty()) {
    gradients =
        torch::autograd::grad(roots, trained, tangents, false, false, /*allow_unused=*/true);
  }
  auto gradient = gradients.begin();
  for (const Tensor& input : inputs_) {
    joint_.gradients.push_back(is_trained(input) ? view_of(*gradient++) : View());
  }

  // Symbols that turned out equal along the way get one name throughout.
  const auto rename = [&](Expr& expr) { expr = env_->simplify(expr); };
  for (Value& value : joint_.graph.values) map_exprs(value.layout, rename);
  for (View& view : joint_.outputs) map_exprs(view.layout, rename);
  for (View& view : joint_.gradients) map_exprs(view.layout, rename);
  for (Node& node : joint_.graph.nodes) {
    for (Argument& argument : node.arguments) map_exprs(argument, rename);
  }
  return std::move(joint_);
}

}  // namespace switchyard::compile
