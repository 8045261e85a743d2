#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

// Causal grouped-query attention for the last S of N positions: query i sees the keys up to
// N - S + i. H must be a multiple of G. No mask is formed.
Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNd);

namespace reference {
decltype(kernels::causal_attention) causal_attention;
}

}  // namespace switchyard::kernels
