#include "kernels/attention.h"

#include <ATen/OpMathType.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/attention_parts.h"
#include "kernels/gpu.h"
#include "kernels/registry.h"

namespace switchyard::kernels {

Tensor attention::empty_heads(X like_BHSd) {
  const c10::SymIntArrayRef sizes = like_BHSd.sym_sizes();
  return at::empty_symint({sizes[0], sizes[2], sizes[1], sizes[3]}, like_BHSd.options())
      .transpose(1, 2);
}

Tensor attention::packed(X x) {
  return x.stride(3) == 1 && (x.is_cpu() || is_aligned(x)) ? x : empty_heads(x).copy_(x);
}

namespace {

using namespace attention;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Positions = const std::optional<Tensor>&;

void check_shapes(X q, X k, X v) {
  TORCH_CHECK(q.dim() == 4 && k.dim() == 4 && k.sym_sizes() == v.sym_sizes() &&
                  q.sym_size(0) == k.sym_size(0) && q.sym_size(3) == k.sym_size(3) &&
                  q.dtype() == k.dtype() && q.dtype() == v.dtype(),
              "attention cannot pair queries of ", q.dtype(), q.sym_sizes(), " with keys of ",
              k.dtype(), k.sym_sizes(), " and values of ", v.dtype(), v.sym_sizes());
}

Attended attend_meta(X q, X k, X v, Positions) {
  check_shapes(q, k, v);
  return {empty_heads(q), at::empty_symint(q.sym_sizes().slice(0, 3),
                                           q.options().dtype(at::toOpMathType(q.scalar_type())))};
}

Gradients differentiate_meta(X, X q, X k, X v, X, X, Positions) {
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

// The positions before the queries', which all of them see, or else the queries' own.
Tensor span(X x_BGNd, X q_BHSd, bool own) {
  const int64_t before = x_BGNd.size(2) - q_BHSd.size(2);
  return packed(own ? x_BGNd.slice(2, before) : x_BGNd.slice(2, 0, before));
}

// The CPU's causal kernel pairs the first query with the first key. So the two spans are attended
// to apart, and weighted by their softmax denominators.
Attended attend_cpu(X q, X k, X v) {
  if (q.numel() == 0) return attend_plainly(q, k, v);
  const auto part = [&](bool own) {
    return at::_scaled_dot_product_flash_attention_for_cpu(
        packed(q), span(k, q, own), span(v, q, own), /*dropout_p=*/0, /*is_causal=*/own);
  };
  if (q.size(2) == k.size(2)) return part(true);
  const auto [y_before, log_sum_before] = part(false);
  const auto [y_own, log_sum_own] = part(true);
  const Tensor log_sum = at::logaddexp(log_sum_before, log_sum_own);
  const auto weight = [&](X own) { return (own - log_sum).exp().unsqueeze(-1); };
  return {(y_before * weight(log_sum_before) + y_own * weight(log_sum_own)).to(q.scalar_type()),
          log_sum};
}

// Given the whole result and denominator, each span's gradients are exact by themselves.
Gradients differentiate_cpu(X grad, X q, X k, X v, X y, X log_sum) {
  if (q.numel() == 0) return differentiate_plainly(grad, q, k, v, y, log_sum);
  const auto part = [&](bool own) {
    return at::_scaled_dot_product_flash_attention_for_cpu_backward(
        grad, packed(q), span(k, q, own), span(v, q, own), y, log_sum, /*dropout_p=*/0,
        /*is_causal=*/own);
  };
  if (q.size(2) == k.size(2)) return part(true);
  const auto [dq_before, dk_before, dv_before] = part(false);
  const auto [dq_own, dk_own, dv_own] = part(true);
  return {dq_before + dq_own, at::cat({dk_before, dk_own}, 2), at::cat({dv_before, dv_own}, 2)};
}

Documents find_documents(Positions positions_BN, X q, X k) {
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

Tensor queries_of(X x, const Document& d) {
  return x.narrow(0, d.row, 1).slice(2, d.first_query, d.end_query);
}

Tensor keys_of(X x, const Document& d) {
  return x.narrow(0, d.row, 1).slice(2, d.first_key, d.end_key);
}

Attended attend(X q, X k, X v, Positions positions) {
  check_shapes(q, k, v);
  const Documents documents = find_documents(positions, q, k);
  if (has_gpu_kernel(q)) return attend_on_gpu(q, k, v, documents);
  const auto attend_whole = q.is_cpu() ? attend_cpu : attend_plainly;
  if (documents.empty()) return attend_whole(q, k, v);
  const auto [y, log_sum] = attend_meta(q, k, v, positions);
  for (const Document& d : documents) {
    if (d.end_query == 0) continue;
    const Attended own = attend_whole(queries_of(q, d), keys_of(k, d), keys_of(v, d));
    queries_of(y, d).copy_(std::get<0>(own));
    queries_of(log_sum, d).copy_(std::get<1>(own));
  }
  return {y, log_sum};
}

Gradients differentiate(X grad, X q, X k, X v, X y, X log_sum, Positions positions) {
  const Documents documents = find_documents(positions, q, k);
  if (has_gpu_kernel(q)) return differentiate_on_gpu(grad, q, k, v, y, log_sum, documents);
  const auto differentiate_whole = q.is_cpu() ? differentiate_cpu : differentiate_plainly;
  if (documents.empty()) return differentiate_whole(grad, q, k, v, y, log_sum);
  const auto [dq, dk, dv] = differentiate_meta(grad, q, k, v, y, log_sum, positions);
  for (const Document& d : documents) {
    if (d.end_query == 0) {
      keys_of(dk, d).zero_();
      keys_of(dv, d).zero_();
      continue;
    }
    const Gradients own =
        differentiate_whole(queries_of(grad, d), queries_of(q, d), keys_of(k, d), keys_of(v, d),
                            queries_of(y, d), queries_of(log_sum, d));
    queries_of(dq, d).copy_(std::get<0>(own));
    keys_of(dk, d).copy_(std::get<1>(own));
    keys_of(dv, d).copy_(std::get<2>(own));
  }
  return {dq, dk, dv};
}

std::optional<Tensor> if_defined(X x) { return x.defined() ? std::optional(x) : std::nullopt; }

struct Attention : torch::autograd::Function<Attention> {
  static Tensor forward(AutogradContext* context, X q, X k, X v, Positions positions) {
    static const auto op = find_operator<decltype(attend)>("switchyard::attention");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [y, log_sum] = op.call(q, k, v, positions);
    context->save_for_backward({q, k, v, y, log_sum, positions.value_or(Tensor())});
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op = find_operator<decltype(differentiate)>("switchyard::attention_backward");
    const variable_list saved = context->get_saved_variables();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [dq, dk, dv] =
        op.call(grads[0], saved[0], saved[1], saved[2], saved[3], saved[4], if_defined(saved[5]));
    return {dq, dk, dv, Tensor()};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def("attention(Tensor q, Tensor k, Tensor v, Tensor? positions=None) -> (Tensor, Tensor)",
              {kPure});
  library.impl("attention", dispatch(DispatchKey::CompositeExplicitAutograd, attend));
  library.impl("attention", dispatch(DispatchKey::Meta, attend_meta));

  library.def(
      "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor y, Tensor log_sum, "
      "Tensor? positions=None) -> (Tensor, Tensor, Tensor)",
      {kPure});
  library.impl("attention_backward",
               dispatch(DispatchKey::CompositeExplicitAutograd, differentiate));
  library.impl("attention_backward", dispatch(DispatchKey::Meta, differentiate_meta));
}

Tensor causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNd,
                        const Tensor& positions_BN) {
  return Attention::apply(q_BHSd, k_BGNd, v_BGNd, if_defined(positions_BN));
}

Tensor reference::causal_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNd,
                                   const Tensor& positions_BN) {
  Tensor mask = is_seen(q_BHSd, k_BGNd);
  if (positions_BN.defined()) {
    const Tensor document_B11N =
        (positions_BN == 0).cumsum(1).to(mask.device()).view({q_BHSd.size(0), 1, 1, -1});
    mask = mask & (document_B11N.slice(3, -q_BHSd.size(2)).mT() == document_B11N);
  }
  return at::scaled_dot_product_attention(q_BHSd, k_BGNd, v_BGNd, mask,
                                          /*dropout_p=*/0, /*is_causal=*/false, /*scale=*/{},
                                          /*enable_gqa=*/true);
}

}  // namespace switchyard::kernels
