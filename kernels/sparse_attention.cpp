#include "kernels/sparse_attention.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/attention_parts.h"
#include "kernels/cost.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace sparse {
namespace {

using attention::Attended;
using attention::Gradients;
using attention::X;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// How many queries' scores exist at once, if each has so many.
int64_t queries_per_tile(X like, int64_t scores) {
  return std::clamp<int64_t>((like.is_cpu() ? 1 << 24 : 1 << 28) / std::max<int64_t>(scores, 1), 1,
                             512);
}

// Which of N keys each query lists, as [B, 1, S, N].
Tensor is_listed(X keys_BSK, int64_t count) {
  const Tensor listed = at::zeros({keys_BSK.size(0), keys_BSK.size(1), count + 1},
                                  keys_BSK.options().dtype(at::kBool));
  return listed.scatter_(2, keys_BSK.to(at::kLong) + 1, true).slice(2, 1).unsqueeze(1);
}

// Some queries, and the keys up to the last of them.
struct Tile {
  Tensor queries_of(X x) const { return x.slice(2, first, end); }
  Tensor keys_of(X x) const { return x.slice(2, 0, keys); }
  Tensor seen(X keys_BSK) const { return is_listed(keys_BSK.slice(1, first, end), keys); }

  int64_t first;
  int64_t end;
  int64_t keys;
};

std::vector<Tile> tiles_of(X q, X k) {
  const int64_t size = queries_per_tile(q, q.size(0) * q.size(1) * k.size(2));
  std::vector<Tile> tiles;
  for (int64_t first = 0; first < q.size(2); first += size) {
    const int64_t end = std::min(first + size, q.size(2));
    tiles.push_back({first, end, k.size(2) - q.size(2) + end});
  }
  return tiles;
}

Attended attend_meta(X q, X k, X v, X keys, double) {
  attention::check_shapes(q, k, v);
  TORCH_CHECK(keys.dim() == 3 && keys.sym_size(0) == q.sym_size(0) &&
                  keys.sym_size(1) == q.sym_size(2) && keys.dtype() == at::kInt,
              "sparse attention needs int32 keys for each of the queries ", q.sym_sizes(), ", not ",
              keys.dtype(), keys.sym_sizes());
  return {attention::empty_heads(q, v.sym_size(3)), attention::empty_log_sums(q)};
}

Gradients differentiate_meta(X, X q, X k, X v, X, X, X, double) {
  return {attention::empty_heads(q), attention::empty_heads(k), attention::empty_heads(v)};
}

Attended attend(X q, X k, X v, X keys, double scale) {
  const auto [y, log_sum] = attend_meta(q, k, v, keys, scale);
  const Tensor wide_k = k.to(log_sum.dtype()).contiguous();
  const Tensor wide_v = v.to(log_sum.dtype()).contiguous();
  for (const Tile& t : tiles_of(q, k)) {
    const Attended own = attention::attend_to_seen(t.queries_of(q), t.keys_of(wide_k),
                                                   t.keys_of(wide_v), t.seen(keys), scale);
    t.queries_of(y).copy_(std::get<0>(own));
    t.queries_of(log_sum).copy_(std::get<1>(own));
  }
  return {y, log_sum};
}

Gradients differentiate(X grad, X q, X k, X v, X y, X log_sum, X keys, double scale) {
  const Tensor dq = attention::empty_heads(q);
  const Tensor wide_k = k.to(log_sum.dtype()).contiguous();
  const Tensor wide_v = v.to(log_sum.dtype()).contiguous();
  const Tensor dk = attention::empty_heads(wide_k).zero_();
  const Tensor dv = attention::empty_heads(wide_v).zero_();
  for (const Tile& t : tiles_of(q, k)) {
    const Gradients own = attention::differentiate_seen(
        t.queries_of(grad), t.queries_of(q), t.keys_of(wide_k), t.keys_of(wide_v), t.queries_of(y),
        t.queries_of(log_sum), t.seen(keys), scale);
    t.queries_of(dq).copy_(std::get<0>(own));
    t.keys_of(dk).add_(std::get<1>(own));
    t.keys_of(dv).add_(std::get<2>(own));
  }
  return {dq, dk.to(k.scalar_type()), dv.to(v.scalar_type())};
}

Attended call(X q, X k, X v, X keys, double scale) {
  static const auto op = find_operator<decltype(attend)>("switchyard::sparse_attention");
  return op.call(q, k, v, keys, scale);
}

struct SparseAttention : torch::autograd::Function<SparseAttention> {
  static variable_list forward(AutogradContext* context, X q, X k, X v, X keys, double scale) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [y, log_sum] = call(q, k, v, keys, scale);
    context->save_for_backward({q, k, v, y, log_sum, keys});
    context->saved_data["scale"] = scale;
    context->mark_non_differentiable({log_sum});
    return {y, log_sum};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op =
        find_operator<decltype(differentiate)>("switchyard::sparse_attention_backward");
    const variable_list in = context->get_saved_variables();
    const auto [dq, dk, dv] = op.call(grads[0], in[0], in[1], in[2], in[3], in[4], in[5],
                                      context->saved_data["scale"].toDouble());
    return {dq, dk, dv, Tensor(), Tensor()};
  }

  static Attended run(X q, X k, X v, X keys, double scale) {
    const variable_list out = apply(q, k, v, keys, scale);
    return {out[0], out[1]};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def(
      "sparse_attention(Tensor q, Tensor k, Tensor v, Tensor keys, float scale) -> "
      "(Tensor, Tensor)",
      {kPure});
  declare_cost("switchyard::sparse_attention", Cost::kAttention);
  library.impl("sparse_attention", dispatch(DispatchKey::CompositeExplicitAutograd, attend));
  library.impl("sparse_attention", dispatch(DispatchKey::Meta, attend_meta));
  library.impl("sparse_attention", dispatch(DispatchKey::Autograd, SparseAttention::run));

  library.def(
      "sparse_attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor y, "
      "Tensor log_sum, Tensor keys, float scale) -> (Tensor, Tensor, Tensor)",
      {kPure});
  library.impl("sparse_attention_backward",
               dispatch(DispatchKey::CompositeExplicitAutograd, differentiate));
  library.impl("sparse_attention_backward", dispatch(DispatchKey::Meta, differentiate_meta));
}

}  // namespace sparse

Tensor select_keys(const Tensor& q_BSHd, const Tensor& k_BNd, const Tensor& weight_BSH,
                   const Tensor& first_BS, const Tensor& last_BS, int64_t count) {
  const at::NoGradGuard no_grad;
  const int64_t heads = q_BSHd.size(2);
  const Tensor k_BdN = k_BNd.to(at::kFloat).mT();
  const Tensor index_N = at::arange(k_BNd.size(1), last_BS.options());
  const int64_t size = sparse::queries_per_tile(q_BSHd, k_BNd.size(0) * heads * k_BNd.size(1));
  std::vector<Tensor> chosen;
  for (int64_t first = 0; first < q_BSHd.size(1); first += size) {
    const auto own = [&](const Tensor& x_BS) { return x_BS.slice(1, first, first + size); };
    const Tensor dots_BsHN =
        own(q_BSHd).to(at::kFloat).flatten(1, 2).bmm(k_BdN).relu_().unflatten(1, {-1, heads});
    const Tensor score_BsN =
        own(weight_BSH).to(at::kFloat).unsqueeze(2).matmul(dots_BsHN).squeeze(2);
    const Tensor is_hidden_BsN =
        ((index_N < own(first_BS).unsqueeze(2)) | (index_N > own(last_BS).unsqueeze(2)))
            .expand_as(score_BsN);
    const Tensor best_BsK = score_BsN.masked_fill_(is_hidden_BsN, -INFINITY)
                                .argsort(/*stable=*/true, 2, /*descending=*/true)
                                .slice(2, 0, count);
    chosen.push_back(best_BsK.masked_fill(is_hidden_BsN.gather(2, best_BsK), -1).to(at::kInt));
  }
  return at::cat(chosen, 1);
}

Tensor sparse_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNe,
                        const Tensor& keys_BSK, double scale) {
  return std::get<0>(sparse::call(q_BHSd, k_BGNd, v_BGNe, keys_BSK, scale));
}

Tensor reference::sparse_attention(const Tensor& q_BHSd, const Tensor& k_BGNd, const Tensor& v_BGNe,
                                   const Tensor& keys_BSK, double scale) {
  const Tensor is_seen_B1SN =
      (keys_BSK.unsqueeze(3) == at::arange(k_BGNd.size(2), keys_BSK.options())).any(2).unsqueeze(1);
  return at::scaled_dot_product_attention(q_BHSd, k_BGNd, v_BGNe, is_seen_B1SN, /*dropout_p=*/0,
                                          /*is_causal=*/false, scale, /*enable_gqa=*/true);
}

}  // namespace switchyard::kernels
