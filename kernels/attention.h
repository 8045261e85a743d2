#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

// Causal grouped-query attention for the last S of N positions: query i sees the keys up to
// N - S + i. H must be a multiple of G. No mask is formed.
//
// With `positions_BN`, a query sees only its own document, and one starts wherever they are 0. They
// are int64 and stay on the host, so that no device is waited for.
Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNd,
                        const Tensor& positions_BN = {});

namespace reference {
Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNd,
                        const Tensor& positions_BN = {});
}

}  // namespace switchyard::kernels
