// Attention on a GPU: cuDNN's kernel where LibTorch would choose it, and otherwise FlashAttention-2
// (arXiv:2307.08691), whose causal form pairs the last query with the last key.
#include <ATen/SDPBackend.h>

#include "kernels/attention_parts.h"
#include "kernels/gpu.h"
#include "kernels/pinned.h"

namespace switchyard::kernels::attention {
namespace {

constexpr double kNoDropout = 0;
constexpr bool kCausal = true;

// cuDNN pairs the first query with the first key. It also builds a plan for each new shape, which
// pays only for the long, round lengths that training repeats.
bool prefers_cudnn(X q, X k, X v) {
  return q.is_cuda() && q.size(2) == k.size(2) && q.size(2) >= 1024 && q.size(2) % 128 == 0 &&
         q.size(3) <= 128 &&
         at::_fused_sdp_choice(q, k, v, /*attn_mask=*/{}, kNoDropout, kCausal, /*scale=*/{},
                               /*enable_gqa=*/true) ==
             static_cast<int64_t>(at::SDPBackend::cudnn_attention);
}

// All rows as one, and where each document begins in it.
struct Joined {
  Joined(const Documents& documents, X q, X k) : rows(q.size(0)) {
    const Tensor host = at::zeros({2, std::ssize(documents) + 1}, at::kInt);
    auto ends = host.accessor<int32_t, 2>();
    for (int64_t i = 0; const auto& [row, first_query, end_query, first_key, end_key] : documents) {
      ++i;
      ends[0][i] = c10::checked_convert<int32_t>(row * q.size(2) + end_query, "int32");
      ends[1][i] = c10::checked_convert<int32_t>(row * k.size(2) + end_key, "int32");
      most_queries = std::max(most_queries, end_query - first_query);
      most_keys = std::max(most_keys, end_key - first_key);
    }
    bounds = queue_copy(host, q.device());
  }

  static Tensor join(X x_BHSd) { return packed(x_BHSd).transpose(1, 2).flatten(0, 1); }
  Tensor split(X x_THd) const { return x_THd.unflatten(0, {rows, -1}).transpose(1, 2); }

  int64_t rows;
  Tensor bounds;             // Among the queries, and among the keys.
  int64_t most_queries = 2;  // Told of 1, the kernel assumes that each document has exactly one.
  int64_t most_keys = 0;
};

}  // namespace

bool has_gpu_kernel(X q) {
  return suits_gpu_kernels(q) && q.element_size() == 2 && q.numel() > 0 && q.size(3) % 8 == 0 &&
         q.size(3) <= 256 && find_gpu(q.device())->info.capability >= 80;
}

Attended attend_on_gpu(X q_BHSd, X k_BGNd, X v_BGNd, const Documents& documents) {
  const Tensor q = packed(q_BHSd);
  const Tensor k = packed(k_BGNd);
  const Tensor v = packed(v_BGNd);
  if (!documents.empty()) {
    const Joined all(documents, q, k);
    const auto results = at::_flash_attention_forward(
        Joined::join(q), Joined::join(k), Joined::join(v), all.bounds[0], all.bounds[1],
        all.most_queries, all.most_keys, kNoDropout, kCausal, /*return_debug_mask=*/false);
    return {all.split(std::get<0>(results)), all.split(std::get<1>(results).t()).contiguous()};
  }
  if (prefers_cudnn(q, k, v)) {
    const auto results = at::_scaled_dot_product_cudnn_attention(
        q, k, v, /*attn_bias=*/{}, /*compute_log_sumexp=*/true, kNoDropout, kCausal);
    return {std::get<0>(results), std::get<1>(results).view(q.sizes().slice(0, 3))};
  }
  const auto results = at::_scaled_dot_product_flash_attention(q, k, v, kNoDropout, kCausal);
  return {std::get<0>(results), std::get<1>(results)};
}

Gradients differentiate_on_gpu(X grad, X q_BHSd, X k_BGNd, X v_BGNd, X y, X log_sum,
                               const Documents& documents) {
  const Tensor q = packed(q_BHSd);
  const Tensor k = packed(k_BGNd);
  const Tensor v = packed(v_BGNd);
  const Tensor seeds = at::empty({2}, q.options().dtype(at::kUInt64));  // For dropout alone.
  if (!documents.empty()) {
    const Joined all(documents, q, k);
    const auto [dq, dk, dv] = at::_flash_attention_backward(
        Joined::join(grad), Joined::join(q), Joined::join(k), Joined::join(v), Joined::join(y),
        log_sum.transpose(0, 1).contiguous().flatten(1), all.bounds[0], all.bounds[1],
        all.most_queries, all.most_keys, kNoDropout, kCausal, seeds, seeds[0]);
    return {all.split(dq), all.split(dk), all.split(dv)};
  }
  if (prefers_cudnn(q, k, v)) {
    const Tensor seed = seeds.view(at::kLong)[0];
    return at::_scaled_dot_product_cudnn_attention_backward(
        grad.strides() == y.strides() ? packed(grad) : at::empty_like(y).copy_(grad), q, k, v, y,
        log_sum.contiguous().unsqueeze(-1), seed, seed, /*attn_bias=*/{}, /*cum_seq_q=*/{},
        /*cum_seq_k=*/{}, q.size(2), k.size(2), kNoDropout, kCausal);
  }
  return at::_scaled_dot_product_flash_attention_backward(
      packed(grad), q, k, v, y, log_sum.contiguous(), /*cum_seq_q=*/{}, /*cum_seq_k=*/{}, q.size(2),
      k.size(2), kNoDropout, kCausal, seeds, seeds[0]);
}

}  // namespace switchyard::kernels::attention
