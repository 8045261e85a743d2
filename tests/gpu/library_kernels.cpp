// The simulated GPU's versions of operators that LibTorch has only for CUDA. Each demands what the
// CUDA kernel of LibTorch 2.11 does, and leaves as much unwritten.
#include <torch/library.h>

#include "tests/gpu/simulator.h"

namespace switchyard::test {
namespace {

using at::Tensor;
using X = const Tensor&;

Tensor wide(X x) {
  TORCH_CHECK(x.device() == simulated_gpu(), "a tensor is on ", x.device());
  TORCH_CHECK(x.numel() > 0 && reinterpret_cast<uintptr_t>(x.const_data_ptr()) % 16 == 0,
              "a tensor is empty or misaligned");
  return on_host(x).to(at::kFloat);
}

Tensor narrowed(X host, X like) {
  Tensor out = at::empty_like(host, host.options().dtype(like.dtype()).device(like.device()));
  on_host(out).copy_(host);
  return out;
}

bool is_transposed(X matrix) {
  const bool transposed = matrix.stride(-2) == 1 && matrix.stride(-1) >= matrix.size(-2);
  TORCH_CHECK(transposed || (matrix.stride(-1) == 1 && matrix.stride(-2) >= matrix.size(-1)),
              "a matrix must lie by rows or by columns");
  TORCH_CHECK(matrix.stride(transposed ? -1 : -2) % 8 == 0,
              "strides must be multiples of 16 bytes");
  return transposed;
}

Tensor grouped_mm(X a, X b, const std::optional<Tensor>& offsets, const std::optional<Tensor>&,
                  std::optional<at::ScalarType>) {
  TORCH_CHECK(a.dtype() == at::kBFloat16 && b.dtype() == at::kBFloat16 && offsets->numel() < 1024,
              "only bfloat16 in under 1,024 groups is done without waiting for the device");
  TORCH_CHECK(offsets->device() == a.device() && offsets->dtype() == at::kInt &&
              offsets->is_contiguous());
  const bool outer = b.dim() == 2;
  const bool b_is_transposed = is_transposed(b);
  TORCH_CHECK(is_transposed(a) == outer && !(outer && b_is_transposed),
              "in this layout, each group would need a multiple of 8 rows");
  const Tensor x = wide(a);
  const Tensor y = wide(b);
  const Tensor out = outer ? at::full({offsets->numel(), a.size(0), b.size(1)}, NAN)
                           : at::full({a.size(0), b.size(2)}, NAN);
  for (int64_t e = 0, start = 0; e < offsets->numel(); ++e) {
    const auto end = on_host(*offsets)[e].item<int64_t>();
    const auto group = [&](X all, int64_t dim) { return all.narrow(dim, start, end - start); };
    if (!outer) group(out, 0).copy_(group(x, 0).mm(y[e]));
    if (outer && end > start) out[e].copy_(group(x, 1).mm(group(y, 0)));
    start = end;
  }
  return narrowed(out, a);
}

Tensor heads(X x) {
  TORCH_CHECK(x.element_size() == 2 && x.size(3) % 8 == 0 && x.size(3) <= 256 && x.stride(3) == 1,
              "flash attention cannot take ", x.dtype(), x.sizes(), " with strides ", x.strides());
  return wide(x);
}

Tensor for_each_query_head(X k, X q) { return k.repeat_interleave(q.size(1) / k.size(1), 1); }

// The last query sees the last key.
Tensor scores(X q, X k) {
  const Tensor unseen = at::ones({q.size(2), k.size(2)}, at::kBool).triu(k.size(2) - q.size(2) + 1);
  return (q.matmul(for_each_query_head(k, q).mT()) / std::sqrt(q.size(3)))
      .masked_fill(unseen, -INFINITY);
}

Tensor by_position(X x_BHSd) { return x_BHSd.transpose(1, 2).contiguous().transpose(1, 2); }

std::tuple<Tensor, Tensor, Tensor, Tensor, c10::SymInt, c10::SymInt, Tensor, Tensor, Tensor> flash(
    X q, X k, X v, double dropout, bool is_causal, bool, std::optional<double> scale) {
  TORCH_CHECK(dropout == 0 && is_causal && !scale);
  const Tensor all = scores(heads(q), heads(k));
  const Tensor y = all.softmax(-1).matmul(for_each_query_head(heads(v), q));
  return {narrowed(by_position(y), q),
          narrowed(all.logsumexp(-1), q.new_empty({0}, at::kFloat)),
          Tensor(),
          Tensor(),
          q.size(2),
          k.size(2),
          Tensor(),
          Tensor(),
          Tensor()};
}

std::tuple<Tensor, Tensor, Tensor> flash_backward(X grad, X q, X k, X v, X y, X log_sum,
                                                  X cum_seq_q, X, c10::SymInt, c10::SymInt,
                                                  double dropout, bool is_causal, X, X,
                                                  std::optional<double> scale) {
  TORCH_CHECK(dropout == 0 && is_causal && !scale && !cum_seq_q.defined() &&
              log_sum.is_contiguous());
  const Tensor g = heads(grad);
  const Tensor weights = (scores(heads(q), heads(k)) - wide(log_sum).unsqueeze(-1)).exp();
  const Tensor of_scores =
      weights / std::sqrt(q.size(3)) *
      (g.matmul(for_each_query_head(heads(v), q).mT()) - (g * heads(y)).sum(-1, true));
  const auto per_group = [&](X x) {
    return narrowed(by_position(x.unflatten(1, {k.size(1), -1}).sum(2)), k);
  };
  return {narrowed(by_position(of_scores.matmul(for_each_query_head(heads(k), q))), q),
          per_group(of_scores.mT().matmul(heads(q))), per_group(weights.mT().matmul(g))};
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_grouped_mm", grouped_mm);
  library.impl("_scaled_dot_product_flash_attention", flash);
  library.impl("_scaled_dot_product_flash_attention_backward", flash_backward);
}

}  // namespace switchyard::test
