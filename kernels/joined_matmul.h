// Several matmuls as one, dense or grouped. The compiler puts it in place of the plain operators,
// so it has no derivative.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace switchyard::kernels {

using at::Tensor;

// With one x: its dense products with each w, side by side. With an x for each w: the sum of their
// products. It is one matmul if the weights lie side by side in memory, as neighbours in a flat
// buffer do. Experts' weights never do, and are copied if that moves fewer bytes than the sums.
Tensor joined_mm(at::TensorList x, at::TensorList w, const std::optional<Tensor>& offsets_E);

// Asking here is what makes a static link keep its registration.
c10::OperatorHandle joined_mm_operator();

}  // namespace switchyard::kernels
