#include "kernels/attention.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/attention_parts.h"
#include "kernels/cost.h"
#include "kernels/gpu/gpu.h"
#include "kernels/registry.h"
#include "kernels/sparse_attention.h"

namespace switchyard::kernels {

void attention::check_shapes(X q, X k, X v) {
  TORCH_CHECK(q.dim() == 4 && k.dim() == 4 && v.dim() == 4 &&
                  k.sym_sizes().slice(0, 3) == v.sym_sizes().slice(0, 3) &&
                  q.sym_size(0) == k.sym_size(0) && q.sym_size(3) == k.sym_size(3) &&
                  q.dtype() == k.dtype() && q.dtype() == v.dtype(),
              "attention cannot pair queries of ", q.dtype(), q.sym_sizes(), " with keys of ",
              k.dtype(), k.sym_sizes(), " and values of ", v.dtype(), v.sym_sizes());
}

Tensor attention::empty_heads(X like_BHSd, const std::optional<c10::SymInt>& width) {
  const c10::SymIntArrayRef sizes = like_BHSd.sym_sizes();
  return at::empty_symint({sizes[0], sizes[2], sizes[1], width.value_or(sizes[3])},
                          like_BHSd.options())
      .transpose(1, 2);
}

Tensor attention::empty_log_sums(X q) {
  return at::empty_symint(q.sym_sizes().slice(0, 3),
                          q.options().dtype(at::toOpMathType(q.scalar_type())));
}

Tensor attention::is_seen(X q, X k, int64_t window) {
  const int64_t before = k.size(2) - q.size(2);
  const Tensor so_far = at::ones({q.size(2), k.size(2)}, q.options().dtype(at::kBool)).tril(before);
  return window == 0 ? so_far : so_far.triu(before + 1 - window);
}

Tensor attention::packed(X x) {
  return x.stride(3) == 1 && (x.is_cpu() || is_aligned(x)) ? x : empty_heads(x).copy_(x);
}

namespace {

using namespace attention;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Optional = const std::optional<Tensor>&;
using Scale = std::optional<double>;

void check_arguments(X q, X k, X v, Optional sinks, int64_t window) {
  attention::check_shapes(q, k, v);
  TORCH_CHECK(!sinks || sinks->sym_sizes() == q.sym_sizes().slice(1, 1),
              "attention needs a sink for each head of the queries ", q.sym_sizes(), ", not ",
              sinks->sym_sizes());
  TORCH_CHECK(window >= 0, "attention cannot have a window of ", window);
}

Attended attend_meta(X q, X k, X v, Optional, Optional sinks, Scale, int64_t window) {
  check_arguments(q, k, v, sinks, window);
  return {empty_heads(q, v.sym_size(3)), empty_log_sums(q)};
}

Gradients differentiate_meta(X, X q, X k, X v, X, X, Optional, Scale, int64_t) {
  return {empty_heads(q), empty_heads(k), empty_heads(v)};
}

Scoring scoring_of(X q, X k, Scale scale, int64_t window) {
  return {scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3)))),
          window < k.size(2) ? window : 0};
}

// LibTorch's kernels know one size of head. More channels, all zero, change no result.
Tensor with_width(X x, int64_t width) {
  if (x.size(3) == width) return x;
  const int64_t kept = std::min(x.size(3), width);
  Tensor resized = empty_heads(x, width);
  resized.slice(3, 0, kept).copy_(x.slice(3, 0, kept));
  resized.slice(3, kept).zero_();
  return resized;
}

Documents find_documents(Optional positions_BN, X q, X k) {
  Documents documents;
  if (!positions_BN || q.numel() == 0) return documents;
  const int64_t keys = k.size(2);
  TORCH_CHECK(positions_BN->is_cpu() && positions_BN->dtype() == at::kLong &&
                  positions_BN->sizes() == at::IntArrayRef({k.size(0), keys}),
              "attention needs an int64 position on the host for each of the keys ", k.sizes(),
              ", not ", positions_BN->toString(), positions_BN->sizes());
  const auto positions = positions_BN->accessor<int64_t, 2>();
  const auto query_at = [&](int64_t key) { return std::max<int64_t>(key - keys + q.size(2), 0); };
  for (int64_t row = 0; row < k.size(0); ++row) {
    for (int64_t first = 0, end = 1; end <= keys; ++end) {
      if (end < keys && positions[row][end] != 0) continue;
      documents.push_back({row, query_at(first), query_at(end), first, end});
      first = end;
    }
  }
  if (std::ssize(documents) == k.size(0)) documents.clear();
  return documents;
}

Attended attend_without_sinks(X q, X k, X v, const Documents& documents, const Scoring& scoring) {
  if (has_simd_kernel(q, k, v)) return attend_with_simd(q, k, v, documents, scoring);
  const auto wide = [&](X x) { return with_width(x, std::max(k.size(3), v.size(3))); };
  const Tensor wide_q = wide(q);
  const auto [wide_y, log_sum] = (has_gpu_kernel(wide_q) ? attend_on_gpu : attend_in_tiles)(
      wide_q, wide(k), wide(v), documents, scoring);
  return {with_width(wide_y, v.size(3)), log_sum};
}

Attended attend(X q, X k, X v, Optional positions, Optional sinks, Scale scale, int64_t window) {
  check_arguments(q, k, v, sinks, window);
  const auto [y, log_sum] = attend_without_sinks(q, k, v, find_documents(positions, q, k),
                                                 scoring_of(q, k, scale, window));
  if (!sinks) return {y, log_sum};
  // A sink only adds to the denominator. Given that, the other gradients need not know of it.
  const Tensor with_sinks = at::logaddexp(log_sum, sinks->to(log_sum.dtype()).unsqueeze(1));
  return {y.mul_((log_sum - with_sinks).exp_().unsqueeze(-1)), with_sinks};
}

Gradients differentiate(X grad, X q, X k, X v, X y, X log_sum, Optional positions, Scale scale,
                        int64_t window) {
  const Documents documents = find_documents(positions, q, k);
  const Scoring scoring = scoring_of(q, k, scale, window);
  if (has_simd_kernel(q, k, v))
    return differentiate_with_simd(grad, q, k, v, y, log_sum, documents, scoring);
  const auto wide = [&](X x) { return with_width(x, std::max(k.size(3), v.size(3))); };
  const Tensor wide_q = wide(q);
  const auto [dq, dk, dv] =
      (has_gpu_kernel(wide_q) ? differentiate_on_gpu : differentiate_in_tiles)(
          wide(grad), wide_q, wide(k), wide(v), wide(y), log_sum, documents, scoring);
  return {with_width(dq, q.size(3)), with_width(dk, k.size(3)), with_width(dv, v.size(3))};
}

Tensor sinks_gradient(X grad, X y, X log_sum, X sinks) {
  const at::ScalarType wide = log_sum.scalar_type();
  const Tensor weight_BHS = (sinks.to(wide).unsqueeze(1) - log_sum).exp();
  return -(weight_BHS * (grad.to(wide) * y).sum(-1))
              .sum(at::IntArrayRef{0, 2})
              .to(sinks.scalar_type());
}

struct Attention : torch::autograd::Function<Attention> {
  static Tensor forward(AutogradContext* context, X q, X k, X v, Optional positions, Optional sinks,
                        Scale scale, int64_t window) {
    static const auto op = find_operator<decltype(attend)>("switchyard::attention");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [y, log_sum] = op.call(q, k, v, positions, sinks, scale, window);
    context->save_for_backward(
        {q, k, v, y, log_sum, positions.value_or(Tensor()), sinks.value_or(Tensor())});
    context->saved_data["scale"] = scale;
    context->saved_data["window"] = window;
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op = find_operator<decltype(differentiate)>("switchyard::attention_backward");
    const variable_list saved = context->get_saved_variables();
    X y = saved[3];
    X log_sum = saved[4];
    X sinks = saved[6];
    const Tensor of_sinks = sinks.defined() ? sinks_gradient(grads[0], y, log_sum, sinks) : sinks;
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [dq, dk, dv] = op.call(
        grads[0], saved[0], saved[1], saved[2], y, log_sum, if_defined(saved[5]),
        context->saved_data["scale"].toOptional<double>(), context->saved_data["window"].toInt());
    return {dq, dk, dv, Tensor(), of_sinks, Tensor(), Tensor()};
  }
};

Tensor attend_differentiably(X q, X k, X v, Optional positions, Optional sinks, Scale scale,
                             int64_t window) {
  return Attention::apply(q, k, v, positions, sinks, scale, window);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  // A region can record an autograd function only as a part of an operator.
  library.def(
      "causal_attention(Tensor q, Tensor k, Tensor v, Tensor? positions, Tensor? sinks, "
      "float? scale, int window) -> Tensor",
      attend_differentiably);

  library.def(
      "attention(Tensor q, Tensor k, Tensor v, Tensor? positions=None, Tensor? sinks=None, "
      "float? scale=None, int window=0) -> (Tensor, Tensor)",
      {kPure});
  declare_cost("switchyard::attention", Cost::kAttention);
  library.impl("attention", dispatch(DispatchKey::CompositeExplicitAutograd, attend));
  library.impl("attention", dispatch(DispatchKey::Meta, attend_meta));

  library.def(
      "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor y, Tensor log_sum, "
      "Tensor? positions=None, float? scale=None, int window=0) -> (Tensor, Tensor, Tensor)",
      {kPure});
  library.impl("attention_backward",
               dispatch(DispatchKey::CompositeExplicitAutograd, differentiate));
  library.impl("attention_backward", dispatch(DispatchKey::Meta, differentiate_meta));
}

Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNe,
                        const AttentionOptions& options) {
  if (options.keys_BSK.defined())
    return sparse_attention(q_BHSd, k_BGNd, v_BGNe, options.keys_BSK, options.scale.value());
  static const auto op =
      find_operator<decltype(attend_differentiably)>("switchyard::causal_attention");
  return op.call(q_BHSd, k_BGNd, v_BGNe, if_defined(options.positions_BN),
                 if_defined(options.sinks_H), options.scale, options.window);
}

Tensor reference::causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNe,
                                   const AttentionOptions& options) {
  Tensor mask = is_seen(q_BHSd, k_BGNd, options.window);
  if (options.positions_BN.defined()) {
    const Tensor document_B11N =
        (options.positions_BN == 0).cumsum(1).to(mask.device()).view({q_BHSd.size(0), 1, 1, -1});
    mask = mask & (document_B11N.slice(3, -q_BHSd.size(2)).mT() == document_B11N);
  }
  const auto attend_to = [&](X k, X v, X seen) {
    return at::scaled_dot_product_attention(q_BHSd, k, v, seen, /*dropout_p=*/0,
                                            /*is_causal=*/false, options.scale,
                                            /*enable_gqa=*/true);
  };
  if (!options.sinks_H.defined()) return attend_to(k_BGNd, v_BGNe, mask);
  // One more key and value, both zero, and a mask that adds the sink to its score.
  const auto one_more = [](X x) { return at::constant_pad_nd(x, {0, 0, 0, 1}); };
  const Tensor added_BHSN =
      q_BHSd.new_zeros({q_BHSd.size(0), q_BHSd.size(1), q_BHSd.size(2), k_BGNd.size(2)})
          .masked_fill(~mask, -INFINITY);
  const Tensor sinks_BHS1 = options.sinks_H.view({-1, 1, 1}).expand_as(added_BHSN.slice(3, 0, 1));
  return attend_to(one_more(k_BGNd), one_more(v_BGNe), at::cat({added_BHSN, sinks_BHS1}, 3));
}

}  // namespace switchyard::kernels
