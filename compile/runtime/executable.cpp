#include "compile/runtime/executable.h"

#include <ATen/record_function.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compile/ir/op_traits.h"
#include "compile/passes/unused_outputs.h"
#include "nn/module.h"

namespace switchyard::compile {
namespace {

// Every later use was compiled for the traced layout, so a result that differs is copied into it.
Tensor conform(Tensor result, const Value& value, Bindings symbols, const Node& node) {
  const at::DimVector sizes = eval(value.layout.sizes, symbols);
  TORCH_CHECK(result.defined() && result.scalar_type() == value.dtype &&
                  result.sizes() == at::IntArrayRef(sizes),
              node.op.schema().name(), " was traced to return ", value.dtype,
              at::IntArrayRef(sizes), " but returned ",
              result.defined() ? c10::str(result.scalar_type(), result.sizes()) : "nothing");
  bool fits = result.storage_offset() == 0 && !result._is_zerotensor();
  for (size_t d = 0; d < sizes.size() && result.numel() > 0; ++d) {
    fits &= sizes[d] == 1 || result.strides()[d] == value.layout.strides[d].eval(symbols);
  }
  if (!fits) result = value.allocate(symbols).copy_(result);
  return result;
}

// "block.before forward_3 (pow, mean, add, rsqrt, mul)"
std::string label_of(const Step& step, const Graph& graph, const std::string& region) {
  std::vector<std::string_view> names;
  for (const int n : step.nodes) {
    const std::string_view name = aten_name(graph.nodes[n].op);
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return fmt::format("{} {} ({})", region, step.kernel->name, fmt::join(names, ", "));
}

}  // namespace

Executable::Executable(Graph graph, const std::vector<ValueId>& results, size_t num_symbols,
                       const std::string& name, const std::string& region)
    : graph_(std::move(graph)),
      steps_(schedule(graph_, results, num_symbols, name)),
      launchers_(steps_.size()) {
  for (const Step& step : steps_)
    labels_.push_back(step.kernel ? label_of(step, graph_, region) : "");
}

std::string Executable::source() const {
  std::string all;
  for (const Step& step : steps_) all += step.kernel ? step.kernel->source : "";
  return all;
}

void link_together(std::initializer_list<Executable*> executables) {
  std::unordered_map<at::Device, std::pair<std::vector<const Kernel*>, std::vector<Launcher*>>>
      by_device;
  for (Executable* executable : executables) {
    for (size_t i = 0; i < executable->steps_.size(); ++i) {
      const std::optional<Kernel>& kernel = executable->steps_[i].kernel;
      if (!kernel) continue;
      by_device[kernel->device].first.push_back(&*kernel);
      by_device[kernel->device].second.push_back(&executable->launchers_[i]);
    }
  }
  for (const auto& [device, entry] : by_device) {
    const auto& [kernels, slots] = entry;
    std::vector<Launcher> built =
        (device.is_cpu() ? build_cpu_kernels : build_cuda_kernels)(kernels);
    for (size_t i = 0; i < slots.size(); ++i) *slots[i] = std::move(built[i]);
  }
}

Executable::Delivery Executable::delivery(ValueId result) const {
  const auto reads = [&](const Node& node) { return contains(node.reads(), result); };
  if (std::ranges::any_of(graph_.nodes, reads)) return Delivery::kNothing;
  for (const Step& step : steps_) {
    const Node& node = graph_.nodes[step.nodes[0]];
    if (step.kernel && contains(step.kernel->writes, result)) return Delivery::kWriting;
    if (!step.kernel && node.outputs == std::vector{result} && overload_into(node))
      return Delivery::kAdding;
  }
  return Delivery::kNothing;
}

std::vector<std::string> Executable::step_names() const {
  std::vector<std::string> names;
  names.reserve(steps_.size());
  for (const Step& step : steps_)
    names.push_back(step.kernel ? "kernel" : graph_.nodes[step.nodes[0]].op.schema().name());
  return names;
}

std::string Executable::str() const {
  std::string text;
  for (const Step& step : steps_) {
    if (step.kernel) text += fmt::format("  kernel {}:\n", step.kernel->name);
    for (const int n : step.nodes)
      text += (step.kernel ? "    " : "  ") + graph_.str(graph_.nodes[n]) + "\n";
    for (const auto& [result, operand] : step.reuses)
      text += fmt::format("    v{} takes the memory of v{}\n", result, operand);
  }
  return text;
}

void Executable::run(Invocation& call) const {
  const c10::impl::LocalDispatchKeySet callers = c10::impl::tls_local_dispatch_key_set();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard as_traced(c10::autocast_dispatch_keyset);
  for (size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    const Node& node = graph_.nodes[step.nodes[0]];
    if (call.only_steps != nullptr && !(*call.only_steps)[i]) {
      // Nothing is computed, but its operands are still let go.
    } else if (is_idle(step, call)) {
      yield_zeros(step, call);
    } else if (step.kernel) {
      RECORD_FUNCTION(labels_[i].c_str(),
                      std::vector<c10::IValue>{step.kernel->bytes.eval(call.symbols)});
      call_kernel(step, launchers_[i], call);
    } else if (node.hooks) {
      const Tensors seen = arguments_of(node, call).back().toTensorVector();
      const c10::impl::ForceDispatchKeyGuard as_in_eager_code(callers);
      call.modules[node.hooks->module]->run_hooks(node.hooks->kind, seen);
    } else if (node.write != Write::kNone) {
      call_write(step, call);
    } else {
      call_operator(node, call);
    }
    for (const ValueId id : step.last_uses) call.buffers[id].reset();
  }
}

std::vector<bool> Executable::steps_for(std::vector<ValueId> values) const {
  const auto is_wanted_value = [&](ValueId id) { return contains(values, id); };
  std::vector<bool> needed(steps_.size());
  for (size_t i = steps_.size(); i-- > 0;) {
    needed[i] = std::ranges::any_of(steps_[i].nodes, [&](int n) {
      const Node& node = graph_.nodes[n];
      return node.ordered || std::ranges::any_of(node.outputs, is_wanted_value);
    });
    if (!needed[i]) continue;
    for (const int n : steps_[i].nodes)
      std::ranges::copy(graph_.nodes[n].reads(), std::back_inserter(values));
  }
  return needed;
}

bool Executable::is_idle(const Step& step, const Invocation& call) const {
  return std::ranges::none_of(
      step.nodes, [&](int n) { return is_wanted(graph_.nodes[n].serves, call.unused_outputs); });
}

void Executable::yield_zeros(const Step& step, Invocation& call) const {
  for (const ValueId id : step.kernel ? step.kernel->writes : graph_.nodes[step.nodes[0]].outputs) {
    if (id != kNoValue) call.buffers[id] = graph_.values[id].allocate(call.symbols).zero_();
  }
}

Tensor Executable::look(const View& view, const Invocation& call) const {
  if (view.value == kNoValue) return {};
  const Tensor& buffer = call.buffers[view.value];
  if (view.layout == graph_.values[view.value].layout) return buffer;
  const auto& [sizes, strides, offset] = view.layout;
  return buffer.as_strided(eval(sizes, call.symbols), eval(strides, call.symbols),
                           buffer.storage_offset() + offset.eval(call.symbols));
}

// A hook or an operator may have kept the operand, or an operator may have returned its input.
Tensor Executable::reusable(const Step& step, ValueId result, const Invocation& call) {
  for (const auto& [taker, operand] : step.reuses) {
    const Tensor& buffer = call.buffers[operand];
    if (taker == result && buffer.use_count() == 1 && buffer.storage().use_count() == 1 &&
        buffer.storage().resizable()) {
      return buffer;
    }
  }
  return {};
}

torch::jit::Stack Executable::arguments_of(const Node& node, const Invocation& call) const {
  torch::jit::Stack stack;
  stack.reserve(node.arguments.size());
  for (const Argument& argument : node.arguments) {
    stack.push_back(
        argument.build(call.symbols, [&](const View& view) { return look(view, call); }));
  }
  return stack;
}

void Executable::call_operator(const Node& node, Invocation& call) const {
  torch::jit::Stack stack = arguments_of(node, call);
  if (node.outputs.size() == 1 && call.destinations.contains(node.outputs[0])) {
    const auto& [memory, adds] = call.destinations.at(node.outputs[0]);
    stack.insert(stack.begin(), {memory, adds});
    return overload_into(node).value().callBoxed(stack);
  }
  if (node.op.schema().overload_name() == "into") {
    Tensor& result = call.buffers[node.outputs[0]];
    result = graph_.values[node.outputs[0]].allocate(call.symbols);
    stack.insert(stack.begin(), {result, false});
    return node.op.callBoxed(stack);
  }
  node.op.callBoxed(stack);
  auto output = node.outputs.begin();
  const auto keep = [&](Tensor result) {
    TORCH_CHECK(output != node.outputs.end(), node.op.schema().name(),
                " returned more tensors than when it was traced");
    const ValueId id = *output++;
    if (id != kNoValue)
      call.buffers[id] = conform(std::move(result), graph_.values[id], call.symbols, node);
  };
  for (c10::IValue& result : stack) {
    if (result.isTensor()) {
      keep(std::move(result).toTensor());
    } else {
      std::ranges::for_each(result.toTensorVector(), keep);
    }
  }
}

void Executable::call_write(const Step& step, Invocation& call) const {
  const Node& node = graph_.nodes[step.nodes[0]];
  const ValueId id = node.outputs[0];
  Tensor target = reusable(step, id, call);
  torch::jit::Stack stack = arguments_of(node, call);
  if (!target.defined())
    target = graph_.values[id].allocate(call.symbols).copy_(stack[0].toTensor());
  call.buffers[id] = target;
  if (node.write == Write::kToPart) {
    target.as_strided(stack[2].toIntVector(), stack[3].toIntVector(), stack[4].toInt())
        .copy_(stack[1].toTensor());
    return;
  }
  stack[0] = std::move(target);
  node.op.callBoxed(stack);
}

Tensor Executable::memory_for(const Step& step, ValueId result, Invocation& call) const {
  if (call.destinations.contains(result)) return call.destinations.at(result).memory;
  const Value& value = graph_.values[result];
  if (value.place) {
    Tensor& whole = call.buffers[value.place->within];
    if (!whole.defined()) whole = graph_.values[value.place->within].allocate(call.symbols);
    return whole.as_strided(eval(value.layout.sizes, call.symbols),
                            eval(value.layout.strides, call.symbols), value.place->offset);
  }
  const Tensor reused = reusable(step, result, call);
  return reused.defined() ? reused : value.allocate(call.symbols);
}

void Executable::call_kernel(const Step& step, const Launcher& launch, Invocation& call) const {
  const Kernel& kernel = *step.kernel;
  c10::SmallVector<void*, 16> pointers;
  for (const ValueId id : kernel.reads) {
    pointers.push_back(const_cast<void*>(call.buffers[id].const_data_ptr()));
  }
  for (const ValueId id : kernel.writes) {
    call.buffers[id] = memory_for(step, id, call);
    pointers.push_back(call.buffers[id].data_ptr());
  }
  launch(pointers, call.symbols);
}

}  // namespace switchyard::compile
