// Token permutation. Each operator is the other's derivative. `index_R` is int64.
//
// `inverse_TK` is optional. For each t it lists every r with index[r] = t, padded with -1, as
// sort_choices() gives it. It spares a GPU from sorting the index for each sum.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

// out[r] = x[index[r]]
Tensor gather_rows(const Tensor& x_TD, const Tensor& index_R, const Tensor& inverse_TK = {});
// out[t] = the sum of x[r] over every r with index[r] = t, added in a fixed order and in at least
// float32. Returns [count, D].
Tensor sum_rows(const Tensor& x_RD, const Tensor& index_R, c10::SymInt count,
                const Tensor& inverse_TK = {});

namespace reference {
Tensor gather_rows(const Tensor& x_TD, const Tensor& index_R);
Tensor sum_rows(const Tensor& x_RD, const Tensor& index_R, c10::SymInt count);
}  // namespace reference

}  // namespace switchyard::kernels
