#include "parallel/context_parallel.h"

namespace switchyard::parallel {
namespace {

std::array<int64_t, 2> chunks_of(const Axis& context) {
  return {context.rank(), 2 * context.size() - 1 - context.rank()};
}

// From the chunks of each of R ranks to whole sequences.
Tensor in_order(const Tensor& x_RBs) {
  const Tensor by_rank = x_RBs.unflatten(2, {2, -1}).transpose(0, 1);
  return at::cat({by_rank.select(2, 0), by_rank.select(2, 1).flip(1)}, 1).flatten(1, 2);
}

Tensor attend(const Tensor& q_BSHd, const Tensor& k_BNGd, const Tensor& v_BNGe,
              const kernels::AttentionOptions& options) {
  return kernels::causal_attention(q_BSHd.transpose(1, 2), k_BNGd.transpose(1, 2),
                                   v_BNGe.transpose(1, 2), options)
      .transpose(1, 2);
}

}  // namespace

Tensor own_chunks(const Tensor& x_BS, const Axis& context) {
  if (context.size() == 1) return x_BS;
  const Tensor chunks = x_BS.unflatten(1, {2 * context.size(), -1});
  const auto [early, late] = chunks_of(context);
  return at::cat({chunks.select(1, early), chunks.select(1, late)}, 1);
}

Tensor gather_chunks(const Tensor& x_Bs, const Axis& context) {
  return context.size() == 1 ? x_Bs : in_order(context.stack(x_Bs));
}

Tensor chunks_to_heads(const Tensor& x_BsH, const Axis& context) {
  if (context.size() == 1) return x_BsH;
  return in_order(context.exchange(x_BsH.unflatten(2, {context.size(), -1}).movedim(2, 0)));
}

Tensor heads_to_chunks(const Tensor& x_BSh, const Axis& context) {
  if (context.size() == 1) return x_BSh;
  const Tensor halves = x_BSh.unflatten(1, {2, context.size(), -1});
  const Tensor x_BRs = at::cat({halves.select(1, 0), halves.select(1, 1).flip(1)}, 2);
  return context.exchange(x_BRs.transpose(0, 1)).movedim(0, 2).flatten(2, 3);
}

Tensor causal_attention(const Tensor& q_BsHd, const Tensor& k_BsGd, const Tensor& v_BsGe,
                        const Axis& context, const kernels::AttentionOptions& options) {
  if (context.size() == 1) return attend(q_BsHd, k_BsGd, v_BsGe, options);
  const Tensor kv_BSG = gather_chunks(at::cat({k_BsGd, v_BsGe}, 3), context);
  const Tensor k_BSGd = kv_BSG.narrow_symint(3, 0, k_BsGd.sym_size(3));
  const Tensor v_BSGe = kv_BSG.narrow_symint(3, k_BsGd.sym_size(3), v_BsGe.sym_size(3));
  const Tensor q_B2cHd = q_BsHd.unflatten(1, {2, -1});
  std::vector<Tensor> results;
  for (const int64_t chunk : chunks_of(context)) {
    const auto seen = [&](const Tensor& x_BS) {
      return x_BS.defined() ? x_BS.narrow_symint(1, 0, q_B2cHd.sym_size(2) * (chunk + 1)) : x_BS;
    };
    kernels::AttentionOptions own = options;
    own.positions_BN = seen(options.positions_BN);
    if (options.keys_BSK.defined())
      own.keys_BSK = options.keys_BSK.unflatten(1, {2, -1}).select(1, std::ssize(results));
    results.push_back(
        attend(q_B2cHd.select(1, std::ssize(results)), seen(k_BSGd), seen(v_BSGe), own));
  }
  return at::cat(results, 1);
}

}  // namespace switchyard::parallel
