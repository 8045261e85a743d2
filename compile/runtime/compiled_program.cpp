#include "compile/runtime/compiled_program.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/cpp_hook.h>
#include <torch/csrc/autograd/custom_function.h>

#include "compile/passes/passes.h"
#include "compile/passes/unused_outputs.h"
#include "compile/recompute/lineage.h"
#include "compile/runtime/first_order.h"
#include "nn/gradient_home.h"

namespace switchyard::compile {

using torch::autograd::AutogradContext;

namespace {

constexpr const char* kWriteRemedy =
    "A compiled region keeps this tensor for its backward. Write to it after the backward, or to a "
    "copy: x = x + y in place of x += y.";

Tensors unpack_saved(const AutogradContext& context) {
  try {
    return context.get_saved_variables();
  } catch (c10::Error& error) {
    if (error.msg().find("modified by an inplace operation") != std::string::npos)
      error.add_context(kWriteRemedy);
    throw;
  }
}

// The gradient that one result gets from another never leaves the graph, so a hook would miss it.
void refuse_hooks_on_partial_gradients(const std::vector<OutputSet>& feeds,
                                       const OutputSet& unused) {
  const auto check = [&](size_t output) {
    TORCH_CHECK(std::ranges::includes(unused, feeds.at(output)),
                "a result of a compiled region has a hook or retains its gradient, but another "
                "result is computed from it; use add_gradient_hook on the layer that makes it, or "
                "make the region with RegionOptions::enable = false");
  };
  const auto node = torch::autograd::get_current_node();
  for (const auto& [output, hook] : node->retains_grad_hooks()) check(output);
  for (const auto& hook : node->tensor_pre_hooks()) {
    // LibTorch does not export this type, so dynamic_cast would not link.
    const torch::autograd::FunctionPreHook& any = *hook;
    if (std::string_view(typeid(any).name()).ends_with("CppFunctionTensorPreHookE"))
      check(static_cast<const torch::autograd::CppFunctionTensorPreHook&>(any).value_idx_);
  }
}

// The inputs that `results` depend on, if whatever passes through pin() is taken as given.
std::vector<ValueId> unpinned_inputs(Graph forward, const std::vector<ValueId>& inputs,
                                     std::vector<ValueId> results) {
  std::erase_if(forward.nodes,
                [](const Node& node) { return node.op.schema().name() == "switchyard::pin"; });
  forward.remove_dead_nodes(results);
  for (const Node& node : forward.nodes)
    std::ranges::copy(node.reads(), std::back_inserter(results));
  std::vector<ValueId> found;
  std::ranges::copy_if(inputs, std::back_inserter(found),
                       [&](ValueId id) { return contains(results, id); });
  return found;
}

Tensor make_result(const Returned& how, const CallInputs& inputs, const Tensors& outputs,
                   Bindings symbols) {
  if (how.from == Returned::From::kNothing) return {};
  Tensor base = how.from == Returned::From::kInput ? inputs[how.index] : outputs[how.index];
  if (how.detached) base = base.detach();
  if (!how.view) return base;
  return base.as_strided(eval(how.view->sizes, symbols), eval(how.view->strides, symbols),
                         base.storage_offset() + how.view->offset.eval(symbols));
}

}  // namespace

// What a backward needs besides its saved activations. It holds its own program, so a later
// recompile cannot change which graph it runs.
struct Program::Call : torch::CustomClassHolder {
  std::shared_ptr<const Program> program;
  Symbols symbols;
  Extent extent = Extent::kWhole;
  std::vector<const nn::Module*> modules;
  // The slots' own tensors, not their memory: that can be freed and gathered again in between.
  Tensors parameters;
  std::vector<int64_t> versions;
  Tensors delivered;  // As in the program.
};

struct Program::Function : torch::autograd::Function<Function> {
  static Tensors forward(AutogradContext* context, at::TensorList inputs,
                         const c10::intrusive_ptr<Call>& call) {
    Tensors saved;
    Tensors outputs = call->program->run_forward(inputs, *call, saved);
    Tensors constants;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (call->program->joint_.tangents[i] == kNoValue) constants.push_back(outputs[i]);
    }
    context->mark_non_differentiable(constants);
    context->set_materialize_grads(false);
    context->save_for_backward(std::move(saved));
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& tangents) {
    const auto call =
        c10::static_intrusive_pointer_cast<Call>(context->saved_data["call"].toCapsule());
    Tensors gradients = call->program->run_backward(*call, unpack_saved(*context), tangents);
    if (at::GradMode::is_enabled()) forbid_second_derivative(gradients, tangents);
    gradients.emplace_back();  // For `call`.
    return gradients;
  }
};

Program::Program(const Trace& trace, size_t num_arguments, const Recompute& recompute, bool fuse,
                 std::string* log, const std::string& region, Saving saving)
    : joint_(trace.joint), has_hooks_(std::ranges::any_of(joint_.graph.nodes, [](const Node& n) {
        return n.hooks.has_value();
      })) {
  const Bindings hints = trace.env->hints();
  for (const InputSpec& spec : trace.signature) orders_.push_back(spec.order);
  for (const size_t i : joint_.written_inputs) overwritten_.push_back(joint_.inputs[i]);
  std::vector<ValueId> resident(joint_.inputs.begin() + static_cast<ptrdiff_t>(num_arguments),
                                joint_.inputs.end());
  std::erase_if(resident, [&](ValueId id) { return contains(overwritten_, id); });

  run_passes(joint_, hints, fuse, saving, log);
  Partition parts = partition(joint_, resident, recompute, saving, hints);
  gradient_serves_ = outputs_behind_gradients(joint_);
  gates_ = gate_unused_outputs(parts.backward, hints.size());
  joint_.graph.nodes.clear();
  for (const ValueId id : parts.saved)
    (contains(resident, id) ? saved_parameters_ : saved_activations_).push_back(id);

  std::vector<ValueId> results = values_of(joint_.outputs);
  results.insert(results.end(), parts.saved.begin(), parts.saved.end());
  std::ranges::copy_if(results, std::back_inserter(forward_results_),
                       [&](ValueId id) { return !contains(joint_.inputs, id); });
  recomputed_from_ = unpinned_inputs(parts.forward, joint_.inputs, forward_results_);
  find_lasting(parts.forward, parts.saved);
  std::vector<ValueId> read = results;
  for (const Node& node : parts.forward.nodes)
    std::ranges::copy(node.reads(), std::back_inserter(read));
  for (size_t i = 0; i < joint_.inputs.size(); ++i) {
    if (contains(read, joint_.inputs[i]) || joint_.gradients[i].value != kNoValue)
      used_inputs_.push_back(i);
  }

  forward_.emplace(std::move(parts.forward), results, hints.size(), "forward", region);
  lasting_.steps = forward_->steps_for(lasting_.results);
  backward_.emplace(std::move(parts.backward), values_of(joint_.gradients),
                    hints.size() + gates_.size(), "backward", region);
  find_deliveries(num_arguments);
  if (log != nullptr) {
    *log += fmt::format("forward:\n{}saved: {} and parameters {}\nbackward:\n{}kernels:\n{}{}",
                        forward_->str(), saved_activations_, saved_parameters_, backward_->str(),
                        forward_->source(), backward_->source());
  }
  link_together({&*forward_, &*backward_});
}

void Program::find_deliveries(size_t num_arguments) {
  const std::vector<ValueId> gradients = values_of(joint_.gradients);
  for (size_t place = 0; place < used_inputs_.size(); ++place) {
    const size_t i = used_inputs_[place];
    const auto& [id, layout] = joint_.gradients[i];
    if (i < num_arguments || id == kNoValue || std::ranges::count(gradients, id) > 1) continue;
    const Value& value = joint_.graph.values[id];
    if (!layout.is_contiguous() || !value.layout.is_contiguous() ||
        product(value.layout.sizes) != product(layout.sizes)) {
      continue;
    }
    if (const auto delivery = backward_->delivery(id); delivery != Executable::Delivery::kNothing)
      delivered_.push_back({place, id, delivery == Executable::Delivery::kAdding});
  }
}

void Program::claim_gradient_homes(const Call& call, Invocation& run) const {
  for (size_t i = 0; i < delivered_.size(); ++i) {
    if (!is_wanted(gradient_serves_[used_inputs_[delivered_[i].place]], run.unused_outputs))
      continue;
    const Tensor& parameter = call.delivered[i];
    const Tensor home = nn::GradientHome::find(parameter);
    const Value& value = joint_.graph.values[delivered_[i].gradient];
    if (!home.defined() || home.scalar_type() != value.dtype) continue;
    const bool adds = parameter.grad().defined();
    // Of two slots with one tensor, the second might be computed first.
    const auto is_same = [&](const Tensor& other) { return other.is_same(parameter); };
    if ((adds && !delivered_[i].can_add) || std::ranges::count_if(call.delivered, is_same) > 1)
      continue;
    parameter.mutable_grad() = home;
    run.destinations[delivered_[i].gradient] = {home.view(eval(value.layout.sizes, call.symbols)),
                                                adds};
  }
}

void Program::find_lasting(const Graph& forward, std::vector<ValueId> saved) {
  for (const View& content : std::span(joint_.outputs).last(joint_.written_inputs.size()))
    saved.push_back(content.value);
  std::erase_if(saved, [&](ValueId id) { return contains(joint_.inputs, id); });
  lasting_.inputs = unpinned_inputs(forward, joint_.inputs, saved);
  lasting_.results = std::move(saved);
}

Tensors Program::call(const CallInputs& inputs, const Symbols& symbols, Extent extent) const {
  Tensors used;
  used.reserve(used_inputs_.size());
  for (const size_t i : used_inputs_) used.push_back(lay_out(inputs[i], orders_[i]));
  const auto call = c10::make_intrusive<Call>();
  call->program = shared_from_this();
  call->symbols = symbols;
  call->extent = extent;
  for (const Delivered& each : delivered_) call->delivered.push_back(used[each.place]);
  if (has_hooks_) call->modules = inputs.modules();
  const Tensors outputs = Function::apply(at::TensorList(used), call);
  repeat_writes(inputs, outputs);
  Tensors results;
  results.reserve(joint_.returned.size());
  for (const Returned& how : joint_.returned)
    results.push_back(make_result(how, inputs, outputs, symbols));
  return results;
}

void Program::repeat_writes(const CallInputs& inputs, const Tensors& outputs) const {
  const size_t first = outputs.size() - joint_.written_inputs.size();
  for (size_t w = 0; w < joint_.written_inputs.size(); ++w) {
    const Tensor& content = outputs[first + w];
    const at::AutoGradMode as_the_code_had_it(content.requires_grad());
    inputs[joint_.written_inputs[w]].copy_(content);
  }
}

Tensors Program::run_forward(at::TensorList inputs, Call& call, Tensors& saved) const {
  Invocation run{Tensors(joint_.graph.values.size()), call.symbols, call.modules};
  Tensors& buffers = run.buffers;
  for (size_t i = 0; i < inputs.size(); ++i) buffers[joint_.inputs[used_inputs_[i]]] = inputs[i];
  if (call.extent == Extent::kSaved) run.only_steps = &lasting_.steps;
  {
    const OpaqueStep whole(this, call.symbols, buffers, recomputed_from_);
    const OpaqueStep lasting(this, call.symbols, buffers, lasting_.inputs);
    forward_->run(run);
    // An output that was left out gets no fingerprint, so a checkpoint notices if it is used.
    if (call.extent == Extent::kWhole) whole.made(buffers, forward_results_);
    lasting.made(buffers, lasting_.results);
  }
  for (const ValueId id : forward_results_) {
    if (!buffers[id].defined()) buffers[id] = joint_.graph.values[id].allocate(call.symbols);
  }

  for (const ValueId id : saved_activations_)
    saved.push_back(contains(overwritten_, id) ? buffers[id].clone() : buffers[id]);
  for (const ValueId id : saved_parameters_) {
    call.parameters.push_back(buffers[id]);
    call.versions.push_back(buffers[id]._version());
  }
  Tensors outputs;
  outputs.reserve(joint_.outputs.size());
  for (const View& view : joint_.outputs) outputs.push_back(hand_out(view, run));
  return outputs;
}

// Autograd forbids writing to a view that a function returns, so it does not hear that an output is
// one. They share a version counter all the same, as the backward may keep the buffer.
Tensor Program::hand_out(const View& view, const Invocation& run) const {
  const at::AutoDispatchBelowADInplaceOrView untracked;
  Tensor output = forward_->look(view, run).tensor_data();
  if (!output.is_inference()) {
    torch::autograd::impl::set_version_counter(
        output, torch::autograd::impl::version_counter(run.buffers[view.value]));
  }
  return output;
}

Tensors Program::run_backward(const Call& call, Tensors saved, const Tensors& tangents) const {
  OutputSet unused;
  for (size_t i = 0; i < tangents.size(); ++i) {
    if (!tangents[i].defined()) unused.insert(i);
  }
  refuse_hooks_on_partial_gradients(joint_.feeds, unused);
  Symbols symbols = call.symbols;
  for (const OutputSet& gate : gates_) symbols.push_back(is_wanted(gate, unused) ? 1 : 0);
  Invocation run{Tensors(joint_.graph.values.size()), symbols, call.modules, {}, unused};
  Tensors& buffers = run.buffers;
  for (size_t i = 0; i < saved.size(); ++i) buffers[saved_activations_[i]] = std::move(saved[i]);
  for (size_t i = 0; i < call.parameters.size(); ++i) {
    TORCH_CHECK(call.parameters[i]._version() == call.versions[i],
                "a parameter was changed in place between a region's forward and its backward. ",
                kWriteRemedy);
    buffers[saved_parameters_[i]] = call.parameters[i];
  }
  for (size_t i = 0; i < tangents.size(); ++i) {
    const ValueId id = joint_.tangents[i];
    if (id == kNoValue) continue;
    buffers[id] = tangents[i].defined() ? tangents[i].contiguous()
                                        : joint_.graph.values[id].allocate(symbols).zero_();
  }
  // With create_graph, autograd has to accumulate the gradients itself.
  if (!at::GradMode::is_enabled()) claim_gradient_homes(call, run);
  const at::NoGradGuard no_grad;
  backward_->run(run);

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Tensors gradients;
  gradients.reserve(used_inputs_.size() + 1);
  for (const size_t i : used_inputs_) {
    const View& view = joint_.gradients[i];
    const bool is_returned =
        is_wanted(gradient_serves_[i], unused) && !run.destinations.contains(view.value);
    const Tensor gradient = is_returned ? backward_->look(view, run) : Tensor();
    // Autograd may adopt a tensor that nothing else holds as a .grad, without asking whether its
    // memory is shared.
    const auto shares_memory = [&](const Tensor& other) {
      return gradient.defined() && other.defined() && !other.is_same(gradient) &&
             other.is_alias_of(gradient);
    };
    gradients.push_back(std::ranges::any_of(gradients, shares_memory) ? gradient.clone()
                                                                      : gradient);
  }
  return gradients;
}

Tensor lay_out(const Tensor& tensor, at::IntArrayRef order) {
  if (tensor.is_non_overlapping_and_dense() && follows_order(tensor, order)) return tensor;
  at::DimVector back(order.size());
  for (int64_t d = 0; d < std::ssize(order); ++d) back[order[d]] = d;
  return tensor.permute(order).contiguous().permute(back);
}

}  // namespace switchyard::compile
