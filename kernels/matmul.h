// Dense and grouped matrix products. Operands may have any strides; results are contiguous.
//
// `offsets_E` is int32 and holds the end of each group's rows, so group e is the rows from
// offsets[e - 1] up to offsets[e]. Groups may be empty. Rows past the last group count as zero.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

Tensor mm(const Tensor& a_MK, const Tensor& b_KN);
// Writes that to `out_MN`, or adds it there. The three may differ in dtype: nothing is rounded
// before the result is. It has no derivative.
void mm_into(const Tensor& out_MN, bool adds, const Tensor& a_MK, const Tensor& b_KN);
// Each group's rows times that group's matrix. Returns [R, N].
Tensor grouped_mm(const Tensor& x_RK, const Tensor& w_EKN, const Tensor& offsets_E);
// Each group's transpose(a) b. Returns [E, M, N]. It has no derivative.
Tensor grouped_outer(const Tensor& a_RM, const Tensor& b_RN, const Tensor& offsets_E);

// x transpose(w), over any leading dimensions of x.
Tensor linear(const Tensor& x, const Tensor& w_NK);

// Plain ATen: what the tests compare with, and what runs for other types and devices. It reads the
// offsets on the host.
namespace reference {
Tensor grouped_mm(const Tensor& x_RK, const Tensor& w_EKN, const Tensor& offsets_E);
Tensor grouped_outer(const Tensor& a_RM, const Tensor& b_RN, const Tensor& offsets_E);
}  // namespace reference

}  // namespace switchyard::kernels
