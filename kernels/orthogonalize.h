// Muon's Newton-Schulz iteration (Keller Jordan et al., 2024). It keeps a matrix's singular vectors
// and brings its singular values near 1, with nothing but products.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

// Each of B matrices by itself, in their type. The result is contiguous.
Tensor orthogonalize(const Tensor& x_BMN, int64_t steps);

namespace reference {
Tensor orthogonalize(const Tensor& x_MN, int64_t steps);  // One matrix.
}

}  // namespace switchyard::kernels
