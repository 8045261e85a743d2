// DeepSeek's sparse attention (DeepSeek-V3.2, arXiv:2512.02556): a light indexer chooses the keys
// that each query sees. Both steps score all earlier keys, a tile of queries at a time, so their
// time is quadratic and their memory is not.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

// For each query, the int32 indices of its `count` best keys among those from `first_BS` to
// `last_BS`, with -1 in place of any that it lacks. A key's score is the weighted sum over the
// heads of relu(q . k), and the earlier key wins a tie. It has no derivative.
Tensor select_keys(const Tensor& q_BSHd, const Tensor& k_BNd, const Tensor& weight_BSH,
                   const Tensor& first_BS, const Tensor& last_BS, int64_t count);

// As causal_attention(), but each query sees only the keys that it lists. It must list one.
Tensor sparse_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNe,
                        const Tensor& keys_BSK, double scale);

namespace reference {
Tensor sparse_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNe,
                        const Tensor& keys_BSK, double scale);
}

}  // namespace switchyard::kernels
