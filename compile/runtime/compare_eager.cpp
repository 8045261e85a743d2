#include "compile/runtime/compare_eager.h"

#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/autograd.h>

#include <numeric>

#include "compile/checkpoint.h"
#include "compile/passes/passes.h"
#include "compile/runtime/random_state.h"

namespace switchyard::compile {
namespace {

// Runs that leave no mark and make the same decisions. The first one's pinned tensors are handed to
// the others, since a last bit may break a tie either way.
class Rehearsals final : public nn::Listener {
 public:
  Rehearsals(const Compiled& compiled, const CallInputs& inputs) {
    std::vector<at::Device> devices(compiled.trace.signature.size(), at::kCPU);
    std::ranges::transform(compiled.trace.signature, devices.begin(), &InputSpec::device);
    random_state_ = RandomState(devices);
    for (const size_t i : compiled.trace.joint.written_inputs) {
      if (i >= inputs.first_capture())
        captures_.emplace_back(inputs[i], inputs[i].detach().clone());
    }
  }

  template <typename Work>
  auto run(const Work& work) {
    const OutsideCheckpoint outside;
    const nn::ScopedListener listening(this);
    const Interception pinning([this](const OperatorCall& call) { intercept(call); });
    const auto restore = c10::make_scope_exit([this, state = c10::AutogradState::get_tls_state()] {
      c10::AutogradState::set_tls_state(state);
      undo();
    });
    c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
    return work();
  }

  c10::Scalar read(const nn::AttrBase& attr) override {
    return written_.contains(&attr) ? written_[&attr] : attr.peek();
  }
  void write(const nn::AttrBase& attr, const c10::Scalar& value) override {
    written_[&attr] = value;
  }
  void run_hooks(const nn::Module&, nn::HookKind, at::TensorList) override {}

 private:
  void intercept(const OperatorCall& call) {
    call.proceed();
    if (call.op.schema().name() != "switchyard::pin") return;
    if (next_pin_ == pins_.size()) pins_.push_back(call.stack.back().toTensor().clone());
    call.stack.back() = pins_[next_pin_++].clone();
  }

  void undo() {
    const at::NoGradGuard no_grad;
    random_state_.restore();
    for (const auto& [capture, content] : captures_) capture.copy_(content);
    written_.clear();
    next_pin_ = 0;
  }

  RandomState random_state_;
  std::vector<std::pair<Tensor, Tensor>> captures_;
  std::map<const nn::AttrBase*, c10::Scalar> written_;
  Tensors pins_;
  size_t next_pin_ = 0;
};

Tensor make_tangent(at::IntArrayRef sizes, const at::TensorOptions& options) {
  return at::randn(sizes, at::make_generator<at::CPUGeneratorImpl>(sizes.size()), at::kFloat)
      .to(options);
}

double magnitude(const Tensor& x) {
  return x.defined() ? x.detach().to(at::kDouble).nan_to_num(0, 0, 0).norm().item<double>() : 0;
}

// By the whole tensor, since one element may round or clamp the other way. `floor` is the error
// that is noise however small the tensor. An undefined gradient is zero.
std::string compare(Tensor got, Tensor want, double floor) {
  if (!got.defined() && !want.defined()) return "";
  if (!got.defined()) got = at::zeros_like(want);
  if (!want.defined()) want = at::zeros_like(got);
  if (got.dtype() != want.dtype() || got.sizes() != want.sizes()) {
    return c10::str("is ", got.scalar_type(), got.sizes(), ", not ", want.scalar_type(),
                    want.sizes());
  }
  if (got.is_complex()) return compare(at::view_as_real(got), at::view_as_real(want), floor);
  const auto only_special = [](const Tensor& x) { return x.masked_fill(x.isfinite(), 0); };
  if (!only_special(got).allclose(only_special(want), 0, 0, /*equal_nan=*/true))
    return "has other NaNs or infinities";
  const double tolerance = got.is_floating_point() && got.element_size() < 4 ? 3e-2 : 1e-3;
  const double error = magnitude(got.to(at::kDouble) - want.to(at::kDouble));
  if (error <= tolerance * magnitude(want) + floor) return "";
  return fmt::format("is off by {:.3g} at a norm of {:.3g}", error, magnitude(want));
}

struct Outcome {
  Tensors results;  // The outputs, and then the inputs that were written to.
  Tensors gradients;
};

bool is_read(const JointGraph& joint, size_t input) {
  const auto reads = [&](const Node& node) { return contains(node.reads(), joint.inputs[input]); };
  return std::ranges::any_of(joint.graph.nodes, reads) ||
         contains(joint.results(), joint.inputs[input]);
}

Outcome run_on_copies(const Compiled& compiled, const CallInputs& inputs,
                      const std::function<Tensors(const Tensors&)>& function) {
  Tensors leaves;
  Tensors arguments;
  nn::ScopedBinding binding;
  Tensors copies;
  for (size_t i = 0; i < inputs.tensors.size(); ++i) {
    const size_t first = compiled.trace.signature[i].first_alias;
    Tensor copy = inputs[i];
    // A parameter that the code does not read may have no memory: it could be sharded.
    if (first == i && i >= inputs.num_arguments && !is_read(compiled.trace.joint, i)) {
      leaves.emplace_back();
      copies.push_back(copy);
      continue;
    }
    if (copy.defined() && i < inputs.first_capture())
      copy = copy.detach().clone().set_requires_grad(is_trained(copy));
    leaves.push_back(first == i && is_trained(copy) ? copy : Tensor());
    if (copy.defined() && i < inputs.num_arguments) copy = copy.clone();  // It may be written to.
    copies.push_back(first == i ? copy : copies[first]);
  }
  arguments.assign(copies.begin(), copies.begin() + static_cast<ptrdiff_t>(inputs.num_arguments));
  for (size_t p = 0; p < inputs.module.parameters.size(); ++p) {
    binding.bind(*inputs.module.parameters[p].item, copies[inputs.num_arguments + p]);
  }
  Outcome outcome{function(arguments), Tensors(leaves.size())};
  Tensors roots;
  Tensors tangents;
  for (const Tensor& output : outcome.results) {
    if (!is_trained(output)) continue;
    roots.push_back(output);
    tangents.push_back(make_tangent(output.sizes(), output.options()));
  }
  for (const size_t i : compiled.trace.joint.written_inputs)
    outcome.results.push_back(copies[i].detach().clone());

  Tensors trained;
  std::ranges::copy_if(leaves, std::back_inserter(trained), &Tensor::defined);
  if (roots.empty() || trained.empty()) return outcome;
  const Tensors gradients =
      torch::autograd::grad(roots, trained, tangents, false, false, /*allow_unused=*/true);
  auto gradient = gradients.begin();
  for (size_t i = 0; i < leaves.size(); ++i) {
    if (leaves[i].defined()) outcome.gradients[i] = *gradient++;
  }
  return outcome;
}

std::string compare(const Outcome& got, const Outcome& want, const Signature& signature) {
  if (got.results.size() != want.results.size()) return "they return different numbers of tensors";
  for (size_t i = 0; i < got.results.size(); ++i) {
    const std::string how = compare(got.results[i], want.results[i], 0);
    if (!how.empty()) return fmt::format("result {} {}", i, how);
  }
  // A gradient that is zero in theory, as that of a bias before a softmax, is all rounding.
  double largest = 0;
  for (const Tensor& gradient : want.gradients) largest = std::max(largest, magnitude(gradient));
  for (size_t i = 0; i < got.gradients.size(); ++i) {
    const std::string how = compare(got.gradients[i], want.gradients[i], 1e-6 * largest);
    if (!how.empty()) return fmt::format("the gradient of {} {}", signature[i].name, how);
  }
  return "";
}

// The code is traced again from the same description of its inputs, so any change is its own.
std::string first_changed_operator(const Compiled& compiled) {
  const Trace now =
      trace(compiled.body, compiled.module, compiled.trace.signature, compiled.options);
  if (!now.obstacle.empty()) return "the code can no longer be traced: " + now.obstacle;
  const Graph& before = compiled.trace.joint.graph;
  const Graph& after = now.joint.graph;
  const auto text = [](const Graph& graph, size_t n) {
    return n < graph.nodes.size() ? graph.call_text(graph.nodes[n]) : "nothing more";
  };
  for (size_t n = 0; n < std::max(before.nodes.size(), after.nodes.size()); ++n) {
    if (text(before, n) == text(after, n)) continue;
    return fmt::format(
        "operator {} was traced as {}, but the code now calls {}; it depends on a value that no "
        "guard covers, which should be an argument, an Attr or a watch",
        n, text(before, n), text(after, n));
  }
  return "";
}

// Runs the joint graph fused and unfused, with every value kept.
std::string first_wrong_kernel(const Compiled& compiled, const CallInputs& inputs,
                               const Symbols& symbols, Rehearsals& rehearsals) {
  const std::vector<const nn::Module*> modules = inputs.modules();
  JointGraph joint;
  const auto all_values = [&](bool fuse) {
    joint = compiled.trace.joint;
    run_passes(joint, compiled.trace.env->hints(), fuse, Saving::kAnything, nullptr);
    std::vector<ValueId> ids(joint.graph.values.size());
    std::iota(ids.begin(), ids.end(), 0);
    Executable executable(joint.graph, ids, symbols.size(), "joint");
    link_together({&executable});
    Invocation call{Tensors(ids.size()), symbols, modules};
    for (size_t i = 0; i < joint.inputs.size(); ++i) {
      if (joint.inputs[i] != kNoValue)
        call.buffers[joint.inputs[i]] =
            lay_out(inputs[i].detach(), compiled.trace.signature[i].order);
    }
    for (const ValueId id : joint.tangents) {
      if (id == kNoValue) continue;
      const Tensor like = joint.graph.values[id].allocate(symbols);
      call.buffers[id] = make_tangent(like.sizes(), like.options());
    }
    rehearsals.run([&] { executable.run(call); });
    return call.buffers;
  };
  const Tensors want = all_values(false);
  const Tensors got = all_values(true);
  for (const Node& node : joint.graph.nodes) {
    // The passes that serve fusion add values of their own.
    if (!node.scalarized || node.outputs[0] >= std::ssize(want)) continue;
    const std::string how = compare(got[node.outputs[0]], want[node.outputs[0]], 0);
    if (how.empty()) continue;
    return fmt::format("in the {}, the generated code for {} {}",
                       node.in_backward ? "backward" : "forward", joint.graph.call_text(node), how);
  }
  return "";
}

}  // namespace

std::string find_difference(const Compiled& compiled, const Tensors& arguments,
                            const Symbols& symbols) {
  const OutsideCheckpoint outside;
  if (std::string changed = first_changed_operator(compiled); !changed.empty()) return changed;

  const CallInputs inputs(arguments, compiled.module, compiled.options.captures);
  Rehearsals rehearsals(compiled, inputs);
  const auto rehearse = [&](const std::function<Tensors(const Tensors&)>& function) {
    return rehearsals.run([&] { return run_on_copies(compiled, inputs, function); });
  };
  const Outcome want =
      rehearse([&](const Tensors& in) { return compiled.body(compiled.module, in); });
  const Outcome got = rehearse([&](const Tensors& in) {
    return compiled.program.call({in, compiled.module, compiled.options.captures}, symbols);
  });
  const std::string symptom = compare(got, want, compiled.trace.signature);
  if (symptom.empty()) return "";
  const std::string cause = first_wrong_kernel(compiled, inputs, symbols, rehearsals);
  return cause.empty() ? symptom + ", though each generated kernel agrees with its operators"
                       : cause + ", so " + symptom;
}

}  // namespace switchyard::compile
