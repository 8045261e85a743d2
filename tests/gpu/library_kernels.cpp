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

// Calls `visit` with a cutter of queries and one of keys for each document that has queries. Both
// go from [T, H, ...] to [1, H, t, ...].
template <typename Visit>
void for_each_document(X query_bounds, X key_bounds, int64_t most_queries, int64_t most_keys,
                       Visit visit) {
  const auto cutter = [](X bounds, int64_t i, int64_t most) {
    TORCH_CHECK(bounds.device() == simulated_gpu() && bounds.dtype() == at::kInt &&
                bounds.is_contiguous());
    const auto first = on_host(bounds)[i].template item<int64_t>();
    const auto count = on_host(bounds)[i + 1].template item<int64_t>() - first;
    TORCH_CHECK(count <= most, "a document is longer than the stated longest");
    return [=](X x) { return x.narrow(0, first, count).transpose(0, 1).unsqueeze(0); };
  };
  for (int64_t i = 0; i + 1 < query_bounds.numel(); ++i)
    visit(cutter(query_bounds, i, most_queries), cutter(key_bounds, i, most_keys));
}

// LibTorch's versions differ in their last arguments.
void flash_of_documents(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack a = torch::jit::pop(*stack, op.schema().arguments().size());
  const Tensor& q = a[0].toTensor();
  const Tensor y = at::empty_like(q);
  const Tensor log_sum = q.new_empty({q.size(1), q.size(0)}, at::kFloat);
  for_each_document(
      a[3].toTensor(), a[4].toTensor(), a[5].toInt(), a[6].toInt(), [&](auto queries, auto keys) {
        if (queries(q).numel() == 0) return;
        const auto own = flash(queries(q), keys(a[1].toTensor()), keys(a[2].toTensor()),
                               a[7].toDouble(), a[8].toBool(), false, {});
        queries(y).copy_(std::get<0>(own));
        queries(log_sum.t()).copy_(std::get<1>(own));
      });
  torch::jit::push(*stack, y, log_sum, Tensor(), Tensor(), Tensor());
}

void flash_backward_of_documents(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack a = torch::jit::pop(*stack, op.schema().arguments().size());
  const auto given = [&](size_t i) { return a[i].toTensor(); };
  TORCH_CHECK(given(5).is_contiguous());
  const Tensor dq = at::empty_like(given(1));
  const Tensor dk = at::zeros_like(given(2));
  const Tensor dv = at::zeros_like(given(3));
  for_each_document(given(6), given(7), a[8].toInt(), a[9].toInt(), [&](auto queries, auto keys) {
    if (queries(dq).numel() == 0) return;
    const auto own =
        flash_backward(queries(given(0)), queries(given(1)), keys(given(2)), keys(given(3)),
                       queries(given(4)), queries(given(5).t()).clone(at::MemoryFormat::Contiguous),
                       {}, {}, 0, 0, a[10].toDouble(), a[11].toBool(), {}, {}, {});
    queries(dq).copy_(std::get<0>(own));
    keys(dk).copy_(std::get<1>(own));
    keys(dv).copy_(std::get<2>(own));
  });
  torch::jit::push(*stack, dq, dk, dv);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_grouped_mm", grouped_mm);
  library.impl("_scaled_dot_product_flash_attention", flash);
  library.impl("_scaled_dot_product_flash_attention_backward", flash_backward);
  using torch::CppFunction;
  library.impl("_flash_attention_forward",
               CppFunction::makeFromBoxedFunction<&flash_of_documents>());
  library.impl("_flash_attention_backward",
               CppFunction::makeFromBoxedFunction<&flash_backward_of_documents>());
}

}  // namespace switchyard::test
