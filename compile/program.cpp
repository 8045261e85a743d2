#include "compile/program.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/autograd/custom_function.h>

#include "compile/formulas.h"

namespace switchyard::compile {

using torch::autograd::AutogradContext;

// What a backward needs besides its saved activations. It holds its own program, so a later
// recompile cannot change which graph it runs.
struct Program::Call : torch::CustomClassHolder {
  std::shared_ptr<const Program> program;
  std::vector<int64_t> symbols;
  // The slots' own tensors, not their memory: that can be freed and gathered again in between.
  Tensors parameters;
  std::vector<int64_t> versions;
};

struct Program::Function : torch::autograd::Function<Function> {
  static Tensors forward(AutogradContext* context, at::TensorList inputs,
                         const c10::intrusive_ptr<Call>& call) {
    Tensors saved;
    Tensors outputs = call->program->run_forward(inputs, *call, saved);
    Tensors constants;
    for (size_t i = 0; i < outputs.size(); ++i) {
      if (call->program->signature_.tangents[i] == kNoValue) constants.push_back(outputs[i]);
    }
    context->mark_non_differentiable(constants);
    context->save_for_backward(std::move(saved));
    context->saved_data["call"] = c10::IValue::make_capsule(call);
    return outputs;
  }

  static Tensors backward(AutogradContext* context, const Tensors& tangents) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "a compiled region has no second derivative");
    const auto call =
        c10::static_intrusive_pointer_cast<Call>(context->saved_data["call"].toCapsule());
    Tensors gradients =
        call->program->run_backward(*call, context->get_saved_variables(), tangents);
    gradients.emplace_back();  // For `call`.
    return gradients;
  }
};

Program::Program(JointGraph joint, size_t num_arguments, Bindings hints, bool fuse) {
  if (fuse) scalarize(joint.graph);
  const std::vector<ValueId> parameters(
      joint.inputs.begin() + static_cast<ptrdiff_t>(num_arguments), joint.inputs.end());
  Partition parts = partition(joint, parameters, hints);
  for (const ValueId id : parts.saved) {
    (std::ranges::count(parameters, id) > 0 ? saved_parameters_ : saved_activations_).push_back(id);
  }

  std::vector<ValueId> results = values_of(joint.outputs);
  results.insert(results.end(), parts.saved.begin(), parts.saved.end());
  visible_ = results;
  visible_.insert(visible_.end(), joint.inputs.begin(), joint.inputs.end());
  std::vector<ValueId> read = results;
  for (const Node& node : parts.forward.nodes)
    std::ranges::copy(node.reads(), std::back_inserter(read));
  for (size_t i = 0; i < joint.inputs.size(); ++i) {
    if (std::ranges::count(read, joint.inputs[i]) > 0 || joint.gradients[i].value != kNoValue) {
      used_inputs_.push_back(i);
    }
  }

  forward_.emplace(std::move(parts.forward), results, hints.size(), "forward", source_);
  backward_.emplace(std::move(parts.backward), values_of(joint.gradients), hints.size(), "backward",
                    source_);
  if (!source_.empty()) {
    const KernelLibrary library(std::string(cpu_prelude()) + source_);
    forward_->link(library);
    backward_->link(library);
  }
  joint.graph.nodes.clear();
  signature_ = std::move(joint);
}

Tensors Program::call(const Tensors& inputs, std::vector<int64_t> symbols) const {
  Tensors used;
  used.reserve(used_inputs_.size());
  for (const size_t i : used_inputs_) used.push_back(inputs[i].contiguous());
  const auto call = c10::make_intrusive<Call>();
  call->program = shared_from_this();
  call->symbols = std::move(symbols);
  return Function::apply(at::TensorList(used), call);
}

Tensors Program::run_forward(at::TensorList inputs, Call& call, Tensors& saved) const {
  Tensors buffers(signature_.graph.values.size());
  for (size_t i = 0; i < inputs.size(); ++i)
    buffers[signature_.inputs[used_inputs_[i]]] = inputs[i];
  forward_->run(buffers, call.symbols);

  for (const ValueId id : saved_activations_) saved.push_back(buffers[id]);
  for (const ValueId id : saved_parameters_) {
    call.parameters.push_back(buffers[id]);
    call.versions.push_back(buffers[id]._version());
  }
  Tensors outputs;
  for (size_t i = 0; i < signature_.outputs.size(); ++i) {
    // Autograd has to know of a view only if others can see its buffer. Otherwise it is better
    // not to, since it forbids writing to the views that a function returns.
    std::optional<at::AutoDispatchBelowADInplaceOrView> untracked;
    if (std::ranges::count(visible_, signature_.outputs[i].value) == 1) untracked.emplace();
    Tensor output = forward_->look(signature_.outputs[i], buffers, call.symbols);
    untracked.reset();
    const auto is_same = [&](const Tensor& other) { return other.is_same(output); };
    if (signature_.tangents[i] == kNoValue) {
      output = output.detach();
    } else if (std::ranges::any_of(outputs, is_same)) {
      output = output.alias();  // Each output carries its own history.
    }
    outputs.push_back(std::move(output));
  }
  return outputs;
}

Tensors Program::run_backward(const Call& call, Tensors saved, const Tensors& tangents) const {
  Tensors buffers(signature_.graph.values.size());
  for (size_t i = 0; i < saved.size(); ++i) buffers[saved_activations_[i]] = std::move(saved[i]);
  for (size_t i = 0; i < call.parameters.size(); ++i) {
    TORCH_CHECK(call.parameters[i]._version() == call.versions[i],
                "a parameter was changed in place between a region's forward and its backward");
    buffers[saved_parameters_[i]] = call.parameters[i];
  }
  for (size_t i = 0; i < tangents.size(); ++i) {
    if (signature_.tangents[i] != kNoValue)
      buffers[signature_.tangents[i]] = tangents[i].contiguous();
  }
  backward_->run(buffers, call.symbols);

  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Tensors gradients;
  gradients.reserve(used_inputs_.size() + 1);
  for (const size_t i : used_inputs_) {
    const Tensor gradient = backward_->look(signature_.gradients[i], buffers, call.symbols);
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

std::string Program::describe() const {
  return fmt::format(
      "inputs: {}\nforward:\n{}saved: {} and parameters {}\nbackward:\n{}kernels:\n{}",
      signature_.inputs, forward_->graph().str(), saved_activations_, saved_parameters_,
      backward_->graph().str(), source_);
}

}  // namespace switchyard::compile
