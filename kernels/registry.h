#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace switchyard::kernels {

// A typed handle to one of our operators, for calls that go through the dispatcher.
template <typename Signature>
c10::TypedOperatorHandle<Signature> find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

}  // namespace switchyard::kernels
