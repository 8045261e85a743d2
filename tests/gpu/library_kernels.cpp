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

// cuBLAS's product of 16-bit operands, added to float32.
Tensor& addmm_as_float(X sum, X a, X b, at::ScalarType dtype, const at::Scalar& beta,
                       const at::Scalar& alpha, Tensor& out) {
  TORCH_CHECK(dtype == at::kFloat && out.dtype() == dtype && sum.is_same(out) &&
                  a.element_size() == 2 && a.dtype() == b.dtype(),
              "cuBLAS cannot add ", a.dtype(), " times ", b.dtype(), " to ", out.dtype());
  return out.addmm_(a.to(dtype), b.to(dtype), beta, alpha);
}

Tensor heads(X x) {
  TORCH_CHECK(x.element_size() == 2 && x.size(3) % 8 == 0 && x.size(3) <= 256 && x.stride(3) == 1,
              "flash attention cannot take ", x.dtype(), x.sizes(), " with strides ", x.strides());
  return wide(x);
}

Tensor for_each_query_head(X k, X q) { return k.repeat_interleave(q.size(1) / k.size(1), 1); }

// One call of flash attention. LibTorch's versions differ in their last arguments.
class FlashCall {
 public:
  FlashCall(const c10::OperatorHandle& op, torch::jit::Stack* stack)
      : schema_(op.schema()), arguments_(torch::jit::pop(*stack, schema_.arguments().size())) {
    TORCH_CHECK(get("dropout_p").toDouble() == 0 && get("is_causal").toBool());
    TORCH_CHECK(tensor("key").sizes() == tensor("value").sizes());
  }

  Tensor tensor(const char* name) const {
    return get(name).toOptional<Tensor>().value_or(Tensor());
  }
  bool has_documents() const { return tensor("cum_seq_q").defined(); }
  double scale() const { return get("scale").toDouble(); }

  // The last query sees the last key.
  Tensor scores(X q, X k) const {
    const Tensor back =
        at::arange(k.size(2) - q.size(2), k.size(2)).unsqueeze(1) - at::arange(k.size(2));
    const int64_t furthest = get("window_size_left").toOptional<int64_t>().value_or(k.size(2));
    return (q.matmul(for_each_query_head(k, q).mT()) * scale())
        .masked_fill((back < 0) | (back > furthest), -INFINITY);
  }

  // Calls `visit` with a cutter of queries and one of keys, for the whole batch or for each
  // document that has queries. Both go from [B, S, H, ...] or [T, H, ...] to [b, H, t, ...].
  template <typename Visit>
  void for_each_part(Visit visit) const {
    const auto whole = [](X x) { return x.transpose(1, 2); };
    if (!has_documents()) return visit(whole, whole);
    const auto cutter = [](X bounds, int64_t i, int64_t most) {
      TORCH_CHECK(bounds.device() == simulated_gpu() && bounds.dtype() == at::kInt &&
                  bounds.is_contiguous());
      const auto first = on_host(bounds)[i].template item<int64_t>();
      const auto count = on_host(bounds)[i + 1].template item<int64_t>() - first;
      TORCH_CHECK(count <= most, "a document is longer than the stated longest");
      return [=](X x) { return x.narrow(0, first, count).transpose(0, 1).unsqueeze(0); };
    };
    for (int64_t i = 0; i + 1 < tensor("cum_seq_q").numel(); ++i) {
      const auto queries = cutter(tensor("cum_seq_q"), i, get("max_q").toInt());
      const auto keys = cutter(tensor("cum_seq_k"), i, get("max_k").toInt());
      if (queries(tensor("query")).numel() > 0) visit(queries, keys);
    }
  }

 private:
  const c10::IValue& get(const char* name) const {
    return arguments_[schema_.argumentIndexWithName(name).value()];
  }

  const c10::FunctionSchema& schema_;
  torch::jit::Stack arguments_;
};

void flash(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const FlashCall call(op, stack);
  const Tensor all_q = call.tensor("query");
  const Tensor y = at::empty_like(all_q);
  const Tensor log_sum = all_q.new_empty(all_q.select(-1, 0).mT().sizes(), at::kFloat);
  call.for_each_part([&](auto queries, auto keys) {
    const Tensor q = heads(queries(all_q));
    const Tensor scores = call.scores(q, heads(keys(call.tensor("key"))));
    const Tensor v = for_each_query_head(heads(keys(call.tensor("value"))), q);
    on_host(queries(y)).copy_(scores.softmax(-1).matmul(v));
    on_host(queries(log_sum.mT())).copy_(scores.logsumexp(-1));
  });
  torch::jit::push(*stack, y, log_sum, Tensor(), Tensor(), Tensor());
}

void flash_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const FlashCall call(op, stack);
  const Tensor log_sum = call.tensor("logsumexp");
  TORCH_CHECK(log_sum.is_contiguous() && log_sum.device() == simulated_gpu());
  const Tensor dq = at::empty_like(call.tensor("query"));
  const Tensor dk = at::zeros_like(call.tensor("key"));
  const Tensor dv = at::zeros_like(call.tensor("value"));
  call.for_each_part([&](auto queries, auto keys) {
    const Tensor g = heads(queries(call.tensor("grad_out")));
    const Tensor q = heads(queries(call.tensor("query")));
    const Tensor k = heads(keys(call.tensor("key")));
    const Tensor v = for_each_query_head(heads(keys(call.tensor("value"))), q);
    const Tensor y = heads(queries(call.tensor("out")));
    const Tensor weights = (call.scores(q, k) - on_host(queries(log_sum.mT())).unsqueeze(-1)).exp();
    const Tensor of_scores = weights * call.scale() * (g.matmul(v.mT()) - (g * y).sum(-1, true));
    const auto per_group = [&](X x) { return x.unflatten(1, {k.size(1), -1}).sum(2); };
    on_host(queries(dq)).copy_(of_scores.matmul(for_each_query_head(k, q)));
    on_host(keys(dk)).copy_(per_group(of_scores.mT().matmul(q)));
    on_host(keys(dv)).copy_(per_group(weights.mT().matmul(g)));
  });
  torch::jit::push(*stack, dq, dk, dv);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_grouped_mm", grouped_mm);
  library.impl("addmm.dtype_out", addmm_as_float);
  using torch::CppFunction;
  library.impl("_flash_attention_forward", CppFunction::makeFromBoxedFunction<&flash>());
  library.impl("_flash_attention_backward", CppFunction::makeFromBoxedFunction<&flash_backward>());
}

}  // namespace switchyard::test
