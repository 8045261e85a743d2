// The delta rule as batched matmuls, in the notation of kernels/recurrent/delta_rule_parts.h.
// Tensors here are float32, and start with [N, X]: the chunks, and the heads of all sequences.
#include <ATen/Parallel.h>

#include "kernels/gpu/pinned.h"
#include "kernels/recurrent/delta_rule_parts.h"

namespace switchyard::kernels::delta_rule {
namespace {

Tensor row_sums(const Tensor& x) { return x.sum(-1, /*keepdim=*/true); }

// All that does not depend on the state. Positions past the end write nothing, and do not decay.
struct Chunks {
  explicit Chunks(const DeltaRuleInput& in)
      : sizes(in.v_BSHe.sizes()), size(std::clamp<int64_t>(sizes[1], 1, kChunk)) {
    q = cut(in.q_BSGd);
    k = cut(in.k_BSGd);
    v = cut(in.v_BSHe);
    beta = cut(in.beta_BSH.unsqueeze(-1));
    // Summing each D_ij's own terms loses none of the digits that a difference of sums would.
    const Tensor steps = cut(in.log_decay_BSH.unsqueeze(-1));
    decay = steps.cumsum(2).exp_();
    between = steps.expand({-1, -1, -1, size}).tril(-1).cumsum(2).exp_().tril_();
    if (in.positions_BS.defined()) {
      const Tensor starts_BS = queue_copy((in.positions_BS == 0).to(at::kFloat), v.device());
      const Tensor document = cut(starts_BS.unflatten(1, {-1, 1, 1})).cumsum(2);
      decay.mul_(document == 0);
      between.mul_(document == document.mT());
    }
    total = decay.slice(2, -1);
    remaining = between.slice(2, -1).mT();
    keys = k.matmul(k.mT()).mul_(between).tril_(-1);
    scores = q.matmul(k.mT()).mul_(between);
    inverse = at::linalg_solve_triangular(keys * beta, at::eye(size, v.options()).expand_as(keys),
                                          /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
    reading = inverse.matmul(k * (beta * decay));
    writing = k * remaining;
  }

  // From [B, S, groups, width], with each group repeated for its heads.
  Tensor cut(const Tensor& x) const {
    const int64_t padding = at::divup(sizes[1], size) * size - sizes[1];
    return at::constant_pad_nd(x.to(at::kFloat), {0, 0, 0, 0, 0, padding})
        .unflatten(1, {-1, size})
        .permute({1, 0, 3, 2, 4})
        .unsqueeze(3)
        .expand({-1, -1, -1, sizes[2] / x.size(2), -1, -1})
        .flatten(1, 3);
  }

  // The inverse, which sums over the heads of a group.
  void join(const Tensor& x, const Tensor& out_BSG) const {
    const Tensor by_group = x.unflatten(1, {sizes[0], out_BSG.size(2), -1}).sum(3);
    const Tensor whole = by_group.permute({1, 0, 3, 2, 4}).flatten(1, 2).slice(1, 0, sizes[1]);
    out_BSG.copy_(whole.reshape_as(out_BSG));
  }

  // Returns U, and the states before each chunk and after the last.
  std::pair<Tensor, Tensor> sweep(const Tensor& first_BHde) const {
    const Tensor written = inverse.matmul(v * beta);
    const Tensor states = v.new_empty({v.size(0) + 1, v.size(1), k.size(3), v.size(3)});
    first_BHde.defined() ? states[0].copy_(first_BHde.flatten(0, 1)) : states[0].zero_();
    for (int64_t n = 0; n < v.size(0); ++n) {
      written[n].baddbmm_(reading[n], states[n], 1, -1);
      Tensor next = states[n + 1];
      at::mul_out(next, states[n], total[n]).baddbmm_(writing[n].mT(), written[n]);
    }
    return {written, states};
  }

  at::IntArrayRef sizes;  // Of the values.
  int64_t size;
  Tensor q, k, v, beta;
  Tensor decay, between, total, remaining;  // g, D, g_last and D_last.
  Tensor keys, scores, inverse;             // A without beta, M, and the inverse of I + A.
  Tensor reading, writing;                  // What multiplies Z in U, and what multiplies U in Z'.
};

}  // namespace

void run_batched(const DeltaRuleInput& in, const DeltaRuleOutput& out) {
  const Chunks c(in);
  const auto [written, states] = c.sweep(in.state_BHde);
  const Tensor y = c.q.matmul(states.slice(0, 0, -1)).mul_(c.decay);
  c.join(y.add_(c.scores.matmul(written)), out.y_BSHe);
  out.state_BHde.copy_(states[-1].view_as(out.state_BHde));
}

void differentiate_batched(const DeltaRuleInput& in, const Tensor& dy_BSHe, const Gradients& out) {
  const Chunks c(in);
  const auto [written, all_states] = c.sweep(in.state_BHde);
  const Tensor states = all_states.slice(0, 0, -1);
  const Tensor dy = c.cut(dy_BSHe);

  const Tensor d_written = c.scores.mT().matmul(dy);
  const Tensor d_states =
      at::cat({(c.q * c.decay).mT().matmul(dy), at::zeros_like(states.slice(0, -1))});
  for (int64_t n = dy.size(0) - 1; n >= 0; --n) {
    d_written[n].baddbmm_(c.writing[n], d_states[n + 1]);
    d_states[n].addcmul_(d_states[n + 1], c.total[n]);
    d_states[n].baddbmm_(c.reading[n].mT(), d_written[n], 1, -1);
  }
  const Tensor d_after = d_states.slice(0, 1);

  const Tensor d_errors = c.inverse.mT().matmul(d_written);
  const Tensor d_scores = dy.matmul(written.mT());
  const Tensor d_overlaps = d_errors.matmul(written.mT()).neg_().tril_(-1);  // Of A.
  // The gradients of the queries and keys where they read the state, without beta, and write it.
  const Tensor dq_reading = dy.matmul(states.mT()).mul_(c.decay);
  const Tensor dk_reading = d_errors.matmul(states.mT()).mul_(-c.decay);
  const Tensor dk_writing = written.matmul(d_after.mT()).mul_(c.remaining);
  const Tensor d_qk = d_scores * c.between;
  const Tensor d_kk = d_overlaps * c.between * c.beta;
  c.join(dq_reading + d_qk.matmul(c.k), out.q_BSGd);
  c.join(dk_reading * c.beta + dk_writing + d_qk.mT().matmul(c.q) + (d_kk + d_kk.mT()).matmul(c.k),
         out.k_BSGd);
  c.join(d_errors * c.beta, out.v_BSHe);
  const Tensor of_keys = d_overlaps * c.keys;
  const Tensor of_reading = row_sums(dk_reading * c.k);
  c.join(row_sums(d_errors * c.v) + of_reading + row_sums(of_keys), out.beta_BSH);

  // A position's decay scales every path that starts before it and ends at it or later.
  const auto from_here_on = [](const Tensor& x) { return x.flip(2).cumsum(2).flip(2); };
  const Tensor of_pairs = (d_scores * c.scores + of_keys * c.beta).tril_(-1);
  const Tensor of_writing = row_sums(dk_writing * c.k);
  c.join(from_here_on(row_sums(dq_reading * c.q) + of_reading * c.beta) +
             row_sums(from_here_on(of_pairs).tril_(-1)) +
             at::constant_pad_nd(of_writing, {0, 0, 1, -1}).cumsum(2) +
             c.total * (states * d_after).sum({2, 3}, /*keepdim=*/true),
         out.log_decay_BSH);
}

}  // namespace switchyard::kernels::delta_rule

// The most tensors of each kind that differentiate_batched() holds at once.
int64_t switchyard::kernels::delta_rule_workspace(int64_t key_dim, int64_t value_dim) {
  using delta_rule::kChunk;
  return 4 * (10 * key_dim + 5 * value_dim + 10 * kChunk + 3 * key_dim * value_dim / kChunk);
}
