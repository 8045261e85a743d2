#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace switchyard::kernels {

// Says that an operator has no effects, so that a compiler may drop or repeat it.
inline constexpr at::Tag kPure = at::Tag::pt2_compliant_tag;

// A typed handle to one of our operators, for calls that go through the dispatcher.
template <typename Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

// For an operator's optional argument.
inline std::optional<at::Tensor> if_defined(const at::Tensor& x) {
  return x.defined() ? std::optional(x) : std::nullopt;
}

}  // namespace switchyard::kernels
