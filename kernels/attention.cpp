#include "kernels/attention.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/gpu.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using X = const Tensor&;
using Attended =
    std::tuple<Tensor, Tensor>;  // The result, and the log of each softmax denominator.
using Gradients = std::tuple<Tensor, Tensor, Tensor>;

// Positions lie outside heads in memory, as they do in the layers around.
Tensor empty_heads(X like_BHSd) {
  const c10::SymIntArrayRef sizes = like_BHSd.sym_sizes();
  return at::empty_symint({sizes[0], sizes[2], sizes[1], sizes[3]}, like_BHSd.options())
      .transpose(1, 2);
}

void check_shapes(X q, X k, X v) {
  TORCH_CHECK(q.dim() == 4 && k.dim() == 4 && k.sym_sizes() == v.sym_sizes() &&
                  q.sym_size(0) == k.sym_size(0) && q.sym_size(3) == k.sym_size(3) &&
                  q.dtype() == k.dtype() && q.dtype() == v.dtype(),
              "attention cannot pair queries of ", q.dtype(), q.sym_sizes(), " with keys of ",
              k.dtype(), k.sym_sizes(), " and values of ", v.dtype(), v.sym_sizes());
}

Attended attend_meta(X q, X k, X v) {
  check_shapes(q, k, v);
  return {empty_heads(q), at::empty_symint(q.sym_sizes().slice(0, 3),
                                           q.options().dtype(at::toOpMathType(q.scalar_type())))};
}

Gradients differentiate_meta(X, X q, X k, X v, X, X) {
  return {empty_heads(q), empty_heads(k), empty_heads(v)};
}

Tensor is_seen(X q, X k) {
  return at::ones({q.size(2), k.size(2)}, q.options().dtype(at::kBool)).tril(k.size(2) - q.size(2));
}

// For any type and device. It forms all the scores, one call at a time.
struct Scores {
  Scores(X q, X k) : groups(k.size(1)), scale(1 / std::sqrt(static_cast<double>(q.size(3)))) {
    values = (by_group(q).matmul(by_group(k).mT()) * scale).masked_fill_(~is_seen(q, k), -INFINITY);
  }

  // [B, H, ...] to [B, G, H / G, ...], in at least float32.
  Tensor by_group(X x) const {
    return x.to(at::toOpMathType(x.scalar_type())).unflatten(1, {groups, x.size(1) / groups});
  }
  Tensor weights(X log_sum) const { return (values - by_group(log_sum).unsqueeze(-1)).exp_(); }

  int64_t groups;
  double scale;
  Tensor values;
};

Attended attend_plainly(X q, X k, X v) {
  const Scores scores(q, k);
  const Tensor log_sum = scores.values.logsumexp(-1).flatten(1, 2);
  return {empty_heads(q).copy_(scores.weights(log_sum).matmul(scores.by_group(v)).flatten(1, 2)),
          log_sum};
}

Gradients differentiate_plainly(X grad, X q, X k, X v, X y, X log_sum) {
  const Scores s(q, k);
  const Tensor weights = s.weights(log_sum);
  const Tensor g = s.by_group(grad);
  const Tensor of_scores = (g.matmul(s.by_group(v).mT()) - (g * s.by_group(y)).sum(-1, true))
                               .mul_(weights)
                               .mul_(s.scale);
  return {empty_heads(q).copy_(of_scores.matmul(s.by_group(k)).flatten(1, 2)),
          empty_heads(k).copy_(of_scores.mT().matmul(s.by_group(q)).sum(2)),
          empty_heads(v).copy_(weights.mT().matmul(g).sum(2))};
}

// LibTorch's kernels want each head's channels side by side, and on a GPU aligned.
Tensor packed(X x) {
  return x.stride(3) == 1 && (x.is_cpu() || is_aligned(x)) ? x : empty_heads(x).copy_(x);
}

// The positions before the queries', which all of them see, or else the queries' own.
Tensor span(X x_BGNd, X q_BHSd, bool own) {
  const int64_t before = x_BGNd.size(2) - q_BHSd.size(2);
  return packed(own ? x_BGNd.slice(2, before) : x_BGNd.slice(2, 0, before));
}

// The CPU's causal kernel pairs the first query with the first key. So the two spans are attended
// to apart, and weighted by their softmax denominators.
Attended attend_cpu(X q, X k, X v) {
  check_shapes(q, k, v);
  if (q.numel() == 0) return attend_plainly(q, k, v);
  const auto attend = [&](bool own) {
    return at::_scaled_dot_product_flash_attention_for_cpu(
        packed(q), span(k, q, own), span(v, q, own), /*dropout_p=*/0, /*is_causal=*/own);
  };
  if (q.size(2) == k.size(2)) return attend(true);
  const auto [y_before, log_sum_before] = attend(false);
  const auto [y_own, log_sum_own] = attend(true);
  const Tensor log_sum = at::logaddexp(log_sum_before, log_sum_own);
  const auto weight = [&](X part) { return (part - log_sum).exp().unsqueeze(-1); };
  return {(y_before * weight(log_sum_before) + y_own * weight(log_sum_own)).to(q.scalar_type()),
          log_sum};
}

// Given the whole result and denominator, each span's gradients are exact by themselves.
Gradients differentiate_cpu(X grad, X q, X k, X v, X y, X log_sum) {
  if (q.numel() == 0) return differentiate_plainly(grad, q, k, v, y, log_sum);
  const auto differentiate = [&](bool own) {
    return at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad, packed(q), span(k, q, own), span(v, q, own), y, log_sum, /*dropout_p=*/0,
        /*is_causal=*/own);
  };
  if (q.size(2) == k.size(2)) return differentiate(true);
  const auto [dq_before, dk_before, dv_before] = differentiate(false);
  const auto [dq_own, dk_own, dv_own] = differentiate(true);
  return {dq_before + dq_own, at::cat({dk_before, dk_own}, 2), at::cat({dv_before, dv_own}, 2)};
}

// FlashAttention-2 (arXiv:2307.08691). Its causal form pairs the last query with the last key.
bool has_flash(X q) {
  return suits_gpu_kernels(q) && q.element_size() == 2 && q.numel() > 0 && q.size(3) % 8 == 0 &&
         q.size(3) <= 256 && find_gpu(q.device())->info.capability >= 80;
}

Attended attend_elsewhere(X q, X k, X v) {
  check_shapes(q, k, v);
  if (!has_flash(q)) return attend_plainly(q, k, v);
  const auto results =
      at::_scaled_dot_product_flash_attention(packed(q), packed(k), packed(v),
                                              /*dropout_p=*/0.0, /*is_causal=*/true);
  return {std::get<0>(results), std::get<1>(results)};
}

Gradients differentiate_elsewhere(X grad, X q, X k, X v, X y, X log_sum) {
  if (!has_flash(q)) return differentiate_plainly(grad, q, k, v, y, log_sum);
  const Tensor random_state = at::empty({2}, q.options().dtype(at::kUInt64));  // For dropout alone.
  return at::_scaled_dot_product_flash_attention_backward(
      packed(grad), packed(q), packed(k), packed(v), y, log_sum.contiguous(), /*cum_seq_q=*/{},
      /*cum_seq_k=*/{}, q.size(2), k.size(2), /*dropout_p=*/0, /*is_causal=*/true, random_state,
      random_state[0]);
}

struct Attention : torch::autograd::Function<Attention> {
  static Tensor forward(AutogradContext* context, X q, X k, X v) {
    static const auto op = find_operator<decltype(attend_meta)>("switchyard::attention");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [y, log_sum] = op.call(q, k, v);
    context->save_for_backward({q, k, v, y, log_sum});
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op =
        find_operator<decltype(differentiate_meta)>("switchyard::attention_backward");
    const variable_list saved = context->get_saved_variables();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [dq, dk, dv] = op.call(grads[0], saved[0], saved[1], saved[2], saved[3], saved[4]);
    return {dq, dk, dv};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def("attention(Tensor q, Tensor k, Tensor v) -> (Tensor, Tensor)", {kPure});
  library.impl("attention", dispatch(DispatchKey::CompositeExplicitAutograd, attend_elsewhere));
  library.impl("attention", dispatch(DispatchKey::CPU, attend_cpu));
  library.impl("attention", dispatch(DispatchKey::Meta, attend_meta));

  library.def(
      "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor y, Tensor log_sum) -> "
      "(Tensor, Tensor, Tensor)",
      {kPure});
  library.impl("attention_backward",
               dispatch(DispatchKey::CompositeExplicitAutograd, differentiate_elsewhere));
  library.impl("attention_backward", dispatch(DispatchKey::CPU, differentiate_cpu));
  library.impl("attention_backward", dispatch(DispatchKey::Meta, differentiate_meta));
}

Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNd) {
  return Attention::apply(q_BHSd, k_BGNd, v_BGNd);
}

Tensor reference::causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd,
                                   const Tensor& v_BGNd) {
  return at::scaled_dot_product_attention(q_BHSd, k_BGNd, v_BGNd, is_seen(q_BHSd, k_BGNd),
                                          /*dropout_p=*/0, /*is_causal=*/false, /*scale=*/{},
                                          /*enable_gqa=*/true);
}

}  // namespace switchyard::kernels
