#include "kernels/attention.h"

#include <torch/csrc/autograd/custom_function.h>

namespace switchyard::kernels {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The positions before the queries', which all of them see, or else the queries' own.
Tensor span(const Tensor& x_BGNd, const Tensor& q_BHSd, bool own) {
  const c10::SymInt before = x_BGNd.sym_size(2) - q_BHSd.sym_size(2);
  return own ? x_BGNd.narrow_symint(2, before, q_BHSd.sym_size(2))
             : x_BGNd.narrow_symint(2, 0, before);
}

// LibTorch's causal kernel pairs the first query with the first key. So the two spans are attended
// to apart, and weighted by their softmax denominators.
struct TwoSpans : torch::autograd::Function<TwoSpans> {
  static Tensor forward(AutogradContext* context, const Tensor& q, const Tensor& k,
                        const Tensor& v) {
    const auto attend = [&](bool own) {
      return at::_scaled_dot_product_flash_attention_for_cpu(q, span(k, q, own), span(v, q, own),
                                                             /*dropout_p=*/0, /*is_causal=*/own);
    };
    const auto [y_before, log_sum_before] = attend(false);
    const auto [y_own, log_sum_own] = attend(true);
    const Tensor log_sum = at::logaddexp(log_sum_before, log_sum_own);
    const auto weight = [&](const Tensor& part) { return (part - log_sum).exp().unsqueeze(-1); };
    Tensor y =
        (y_before * weight(log_sum_before) + y_own * weight(log_sum_own)).to(q.scalar_type());
    context->save_for_backward({q, k, v, y, log_sum});
    return y;
  }

  // Given the whole result and denominator, each span's gradients are exact by themselves.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const auto differentiate = [&](bool own) {
      const Tensor& q = saved[0];
      return at::_scaled_dot_product_flash_attention_for_cpu_backward(
          grads[0], q, span(saved[1], q, own), span(saved[2], q, own), saved[3], saved[4],
          /*dropout_p=*/0, /*is_causal=*/own);
    };
    const auto [dq_before, dk_before, dv_before] = differentiate(false);
    const auto [dq_own, dk_own, dv_own] = differentiate(true);
    return {dq_before + dq_own, at::cat({dk_before, dk_own}, 2), at::cat({dv_before, dv_own}, 2)};
  }
};

Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v,
              const std::optional<Tensor>& mask) {
  return at::scaled_dot_product_attention(q, k, v, mask, /*dropout_p=*/0, /*is_causal=*/!mask,
                                          /*scale=*/{}, /*enable_gqa=*/true);
}

}  // namespace

Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNd) {
  if (q_BHSd.sym_size(2) == k_BGNd.sym_size(2)) return attend(q_BHSd, k_BGNd, v_BGNd, {});
  if (!q_BHSd.is_cpu()) return reference::causal_attention(q_BHSd, k_BGNd, v_BGNd);
  return TwoSpans::apply(q_BHSd, k_BGNd, v_BGNd);
}

Tensor reference::causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd,
                                   const Tensor& v_BGNd) {
  const int64_t queries = q_BHSd.size(2);
  const int64_t keys = k_BGNd.size(2);
  return attend(q_BHSd, k_BGNd, v_BGNd,
                at::ones({queries, keys}, q_BHSd.options().dtype(at::kBool)).tril(keys - queries));
}

}  // namespace switchyard::kernels
