#include "compile/trace/signature.h"

#include <fmt/format.h>

namespace switchyard::compile {
namespace {

InputSpec::Dim describe_dim(const Tensor& tensor, int64_t d, ShapePolicy policy,
                            const InputSpec* earlier) {
  const int64_t size = tensor.size(d);
  if (const auto mark = find_mark(tensor, d)) {
    // A tensor can be resized after it was marked.
    return {size, mark->dynamic, true, mark->bounds.contain(size) ? mark->bounds : Bounds()};
  }
  const bool has_varied = earlier != nullptr && std::ssize(earlier->dims) == tensor.dim() &&
                          (earlier->dims[d].dynamic || earlier->dims[d].size != size);
  return {size,
          policy == ShapePolicy::kDynamic || (policy == ShapePolicy::kAutomatic && has_varied)};
}

}  // namespace

CallInputs::CallInputs(const Tensors& arguments, nn::Module& owner, const Tensors& captures)
    : num_arguments(arguments.size()), module(owner.contents()) {
  for (const Tensor& argument : arguments) tensors.push_back(&argument);
  for (const auto& parameter : module.parameters) tensors.push_back(&**parameter.item);
  for (const Tensor& capture : captures) tensors.push_back(&capture);
}

size_t CallInputs::first_alias(size_t i) const {
  if (i >= first_capture() || !tensors[i]->defined()) return i;
  for (size_t j = 0; j < std::min(i, num_arguments); ++j) {
    if (tensors[j]->is_same(*tensors[i])) return j;
  }
  return i;
}

std::vector<const nn::Module*> CallInputs::modules() const {
  std::vector<const nn::Module*> all;
  all.reserve(module.modules.size());
  for (const auto& member : module.modules) all.push_back(member.item);
  return all;
}

std::string InputSpec::dim_name(size_t d) const {
  return fmt::format("dimension {} of {}", d, name);
}

Signature make_signature(const CallInputs& inputs, ShapePolicy policy, const Signature& earlier) {
  Signature signature(inputs.tensors.size());
  for (size_t i = 0; i < signature.size(); ++i) {
    InputSpec& spec = signature[i];
    const bool captured = i >= inputs.first_capture();
    if (captured) {
      spec.name = fmt::format("capture {}", i - inputs.first_capture());
    } else if (i < inputs.num_arguments) {
      spec.name = fmt::format("argument {}", i);
    } else {
      const auto& parameter = inputs.module.parameters[i - inputs.num_arguments];
      spec.name = "parameter " + parameter.name;
      spec.in_built_in_layer = parameter.built_in;
    }
    spec.first_alias = inputs.first_alias(i);
    const Tensor& tensor = inputs[i];
    if (!tensor.defined()) continue;
    spec.dtype = tensor.scalar_type();
    spec.device = tensor.device();
    spec.requires_grad = is_trained(tensor);
    if (spec.requires_grad && i >= inputs.num_arguments && tensor.is_leaf())
      spec.grad_dtype = tensor.grad_dtype();
    const InputSpec* before = earlier.size() == signature.size() ? &earlier[i] : nullptr;
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      // The code holds a capture itself, and sees its real sizes.
      spec.dims.push_back(captured ? InputSpec::Dim{tensor.size(d)}
                                   : describe_dim(tensor, d, policy, before));
    }
    spec.order = memory_order(tensor);
  }
  return signature;
}

std::vector<bool> find_dynamic_arguments(const CallInputs& inputs, ShapePolicy policy,
                                         const Signature& earlier) {
  std::vector<bool> found(inputs.num_arguments);
  for (size_t i = 0; i < found.size(); ++i) {
    const InputSpec* before = earlier.size() == inputs.tensors.size() ? &earlier[i] : nullptr;
    for (int64_t d = 0; inputs[i].defined() && d < inputs[i].dim(); ++d)
      found[i] = found[i] || describe_dim(inputs[i], d, policy, before).dynamic;
  }
  return found;
}

}  // namespace switchyard::compile
