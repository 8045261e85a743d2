#include "compile/guards.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace switchyard::compile {
namespace {

struct Marks final : c10::BackendMeta {
  uint64_t dims = 0;
};

uint64_t marks_of(const Tensor& tensor) {
  const auto* marks = dynamic_cast<const Marks*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return marks == nullptr ? 0 : marks->dims;
}

std::string str(const nn::AttrBase::Value& value) {
  return std::visit([](auto plain) { return fmt::format("{}", plain); }, value);
}

template <typename... Args>
bool fail(std::string* why, fmt::format_string<Args...> message, Args&&... args) {
  if (why != nullptr) *why = fmt::format(message, std::forward<Args>(args)...);
  return false;
}

}  // namespace

void mark_dynamic(const Tensor& tensor, int64_t dim) {
  auto marks = c10::make_intrusive<Marks>();  // A new one: detached copies share the old.
  marks->dims = marks_of(tensor) | uint64_t{1} << c10::maybe_wrap_dim(dim, tensor.dim(), false);
  tensor.unsafeGetTensorImpl()->set_backend_meta(std::move(marks));
}

bool is_trained(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

Guards::Guards(const CallInputs& inputs, nn::Module& module)
    : num_arguments_(inputs.num_arguments), structure_(inputs.module.structure) {
  const std::vector<nn::NamedParameter> parameters = module.named_parameters();
  const size_t first_capture = num_arguments_ + parameters.size();
  for (size_t i = 0; i < inputs.tensors.size(); ++i) {
    const Tensor& tensor = inputs.tensors[i];
    TensorGuard& guard = tensors_.emplace_back();
    if (i < num_arguments_) {
      guard.source = fmt::format("argument {}", i);
    } else if (i < first_capture) {
      guard.source = "parameter " + parameters[i - num_arguments_].name;
    } else {
      guard.source = fmt::format("capture {}", i - first_capture);
    }
    if (!tensor.defined()) continue;
    guard.dtype = tensor.scalar_type();
    guard.device = tensor.device();
    guard.requires_grad = is_trained(tensor);
    const uint64_t marks = i < first_capture ? marks_of(tensor) : 0;
    for (int64_t d = 0; d < tensor.dim(); ++d) {
      guard.sizes.push_back((marks >> d & 1) == 0
                                ? tensor.size(d)
                                : env_->add_symbol(tensor.size(d), fmt::format("dimension {} of {}",
                                                                               d, guard.source)));
    }
  }
}

void Guards::add_attr(size_t index, std::string name, const nn::AttrBase::Value& value) {
  attrs_.push_back({index, std::move(name), value});
}

bool Guards::TensorGuard::check(const Tensor& tensor, std::vector<int64_t>& symbols,
                                std::string* why) const {
  const at::ScalarType actual = tensor.defined() ? tensor.scalar_type() : at::ScalarType::Undefined;
  if (actual != dtype) {
    return fail(why, "the type of {} changed from {} to {}", source, c10::toString(dtype),
                c10::toString(actual));
  }
  if (!tensor.defined()) return true;
  if (tensor.device() != device) {
    return fail(why, "{} moved from {} to {}", source, device.str(), tensor.device().str());
  }
  if (is_trained(tensor) != requires_grad) {
    return fail(why, "requires_grad of {} changed to {}", source, !requires_grad);
  }
  const at::IntArrayRef given = tensor.sizes();
  if (given.size() != sizes.size()) {
    return fail(why, "{} went from {} dimensions to {}", source, sizes.size(), given.size());
  }
  for (size_t d = 0; d < sizes.size(); ++d) {
    const auto fixed = sizes[d].as_constant();
    if (!fixed) symbols.push_back(given[d]);  // Symbols were numbered in this same order.
    if (fixed && *fixed != given[d]) {
      return fail(why,
                  "dimension {} of {} changed from {} to {}; mark_dynamic would keep one graph", d,
                  source, *fixed, given[d]);
    }
  }
  return true;
}

bool Guards::check(const CallInputs& inputs, std::vector<int64_t>& symbols,
                   std::string* why) const {
  if (inputs.num_arguments != num_arguments_) {
    return fail(why, "it was given {} arguments, not {}", inputs.num_arguments, num_arguments_);
  }
  if (inputs.module.structure != structure_) return fail(why, "the module has another structure");
  symbols.clear();
  for (size_t i = 0; i < tensors_.size(); ++i) {
    if (!tensors_[i].check(inputs.tensors[i], symbols, why)) return false;
  }
  for (const auto& [index, name, value] : attrs_) {
    const nn::AttrBase::Value& now = inputs.module.attrs[index]->peek();
    if (now != value)
      return fail(why, "attribute {} changed from {} to {}", name, str(value), str(now));
  }
  for (const Condition& condition : env_->guards()) {
    if (!condition.eval(symbols)) {
      return fail(why, "{} no longer holds at sizes {} ({})", condition.str(), symbols,
                  env_->legend());
    }
  }
  return true;
}

}  // namespace switchyard::compile
