#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

struct AttentionOptions {
  // With these, a query sees only its own document, and one starts wherever they are 0. They are
  // int64 and stay on the host, so that no device is waited for.
  Tensor positions_BN;
  std::optional<double> scale;  // Of the scores. By default, 1 / sqrt(d).
  int64_t window = 0;           // A query sees this many keys at most, its own included. 0: all.
  Tensor sinks_H;  // For each head, the learnt logit of one more key, whose value is zero.
  // With these, it is sparse_attention(), which needs a scale and heeds no other option.
  Tensor keys_BSK;
};

// Causal grouped-query attention for the last S of N positions: query i sees the keys up to
// N - S + i. H must be a multiple of G. Returns [B, H, S, e]. No mask of S x N is formed, and with
// a window the work is linear in S.
Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNe,
                        const AttentionOptions& options = {});

namespace reference {
Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNe,
                        const AttentionOptions& options = {});
}

}  // namespace switchyard::kernels
