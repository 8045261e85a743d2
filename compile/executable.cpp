#include "compile/executable.h"

#include <ATen/Parallel.h>
#include <fmt/format.h>

namespace switchyard::compile {
namespace {

constexpr int64_t kElementsPerThread = 1 << 14;

// Every later use was compiled for the traced layout, so a result that differs is copied into it.
Tensor conform(Tensor result, const Value& value, Bindings symbols, const Node& node) {
  const at::DimVector sizes = eval(value.layout.sizes, symbols);
  TORCH_CHECK(result.defined() && result.scalar_type() == value.dtype &&
                  result.sizes() == at::IntArrayRef(sizes),
              node.op.schema().name(), " was traced to return ", value.dtype,
              at::IntArrayRef(sizes), " but returned something else");
  bool fits = result.storage_offset() == 0 && !result._is_zerotensor();
  for (size_t d = 0; d < sizes.size() && result.numel() > 0; ++d) {
    fits &= sizes[d] == 1 || result.strides()[d] == value.layout.strides[d].eval(symbols);
  }
  if (!fits) result = value.allocate(symbols).copy_(result);
  return result;
}

}  // namespace

Executable::Executable(Graph graph, const std::vector<ValueId>& results, size_t num_symbols,
                       const std::string& name, std::string& source)
    : graph_(std::move(graph)) {
  const std::vector<Group> groups = fuse(graph_);
  constexpr int kNever = -1;
  std::vector<int> last_use(graph_.values.size(), kNever);
  for (int g = 0; g < std::ssize(groups); ++g) {
    for (const int n : groups[g]) {
      for (const ValueId id : graph_.nodes[n].reads()) last_use[id] = g;
      for (const ValueId id : graph_.nodes[n].outputs) {
        if (id != kNoValue) last_use[id] = g;
      }
    }
  }
  for (const ValueId id : results) last_use[id] = kNever;

  for (int g = 0; g < std::ssize(groups); ++g) {
    Step& step = steps_.emplace_back();
    std::vector<bool> escapes(last_use.size());
    for (ValueId id = 0; id < std::ssize(last_use); ++id) {
      escapes[id] = last_use[id] != g;
      if (!escapes[id]) step.last_uses.push_back(id);
    }
    if (!graph_.nodes[groups[g][0]].scalarized) {
      step.node = groups[g][0];
      continue;
    }
    step.kernel_name = fmt::format("{}_{}", name, g);
    step.kernel = generate_cpu_kernel(step.kernel_name, graph_, groups[g], escapes, num_symbols);
    source += std::exchange(step.kernel.source, {});
  }
}

void Executable::link(const KernelLibrary& library) {
  library_ = library;
  for (Step& step : steps_) {
    if (step.node < 0)
      step.function = reinterpret_cast<KernelFunction>(library.find(step.kernel_name));
  }
}

int64_t Executable::num_kernels() const { return std::ranges::count(steps_, -1, &Step::node); }

void Executable::run(Tensors& buffers, Bindings symbols) const {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard as_traced(c10::autocast_dispatch_keyset);
  for (const Step& step : steps_) {
    if (step.node >= 0) {
      call_operator(graph_.nodes[step.node], buffers, symbols);
    } else {
      call_kernel(step, buffers, symbols);
    }
    for (const ValueId id : step.last_uses) buffers[id].reset();
  }
}

Tensor Executable::look(const View& view, const Tensors& buffers, Bindings symbols) const {
  if (view.value == kNoValue) return {};
  const Tensor& buffer = buffers[view.value];
  if (view.layout == graph_.values[view.value].layout) return buffer;
  const auto& [sizes, strides, offset] = view.layout;
  return buffer.as_strided(eval(sizes, symbols), eval(strides, symbols),
                           buffer.storage_offset() + offset.eval(symbols));
}

void Executable::call_operator(const Node& node, Tensors& buffers, Bindings symbols) const {
  torch::jit::Stack stack;
  stack.reserve(node.arguments.size());
  for (const Argument& argument : node.arguments) {
    stack.push_back(argument.build([&](const View& view) { return look(view, buffers, symbols); },
                                   [&](const Expr& size) { return size.eval(symbols); }));
  }
  if (node.writes_to_copy) {
    const ValueId id = node.outputs[0];
    stack[0] = buffers[id] = graph_.values[id].allocate(symbols).copy_(stack[0].toTensor());
    return node.op.callBoxed(stack);
  }
  node.op.callBoxed(stack);
  auto output = node.outputs.begin();
  const auto keep = [&](Tensor result) {
    const ValueId id = *output++;
    if (id != kNoValue) buffers[id] = conform(std::move(result), graph_.values[id], symbols, node);
  };
  for (c10::IValue& result : stack) {
    if (result.isTensor()) {
      keep(std::move(result).toTensor());
    } else {
      std::ranges::for_each(result.toTensorVector(), keep);
    }
  }
}

void Executable::call_kernel(const Step& step, Tensors& buffers, Bindings symbols) const {
  const Kernel& kernel = step.kernel;
  c10::SmallVector<void*, 16> pointers;
  for (const ValueId id : kernel.reads) {
    pointers.push_back(const_cast<void*>(buffers[id].const_data_ptr()));
  }
  for (const ValueId id : kernel.writes) {
    buffers[id] = graph_.values[id].allocate(symbols);
    pointers.push_back(buffers[id].data_ptr());
  }
  const int64_t grain =
      kElementsPerThread / std::max<int64_t>(kernel.elements_per_item.eval(symbols), 1);
  at::parallel_for(0, kernel.items.eval(symbols), grain, [&](int64_t begin, int64_t end) {
    step.function(pointers.data(), symbols.data(), begin, end);
  });
}

}  // namespace switchyard::compile
