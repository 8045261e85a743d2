// Grouped products that take their rows from the tokens, or sum their rows into them, in place of
// an [R, D] copy. combined_mm still makes one if D is too narrow to share among the threads. The
// compiler puts them in place of the plain operators that each comment gives; they have no
// derivatives of their own.
#pragma once

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace switchyard::kernels {

using at::Tensor;

// grouped_mm(gather_rows(x, rows), w, offsets)
Tensor routed_mm(const Tensor& x_UK, const Tensor& rows_R, const Tensor& w_EKN,
                 const Tensor& offsets_E);
// grouped_outer(a, b, offsets), with each operand that has rows gathered by them first
Tensor routed_outer(const Tensor& a, const std::optional<Tensor>& a_rows_R, const Tensor& b,
                    const std::optional<Tensor>& b_rows_R, const Tensor& offsets_E);
// sum_rows(the sum over i of grouped_mm(x[i], w[i], offsets), rows, count)
Tensor combined_mm(at::TensorList x_RK, at::TensorList w_EKN, const Tensor& offsets_E,
                   const Tensor& rows_R, c10::SymInt count);

// One of these, by its full name. Asking here is what makes a static link keep their registration.
c10::OperatorHandle find_routed_operator(const char* name);

}  // namespace switchyard::kernels
