#include "kernels/recurrent/delta_rule.h"

#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/cost.h"
#include "kernels/cpu/simd_dtypes.h"
#include "kernels/recurrent/delta_rule_parts.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace delta_rule {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using X = const Tensor&;
using Optional = const std::optional<Tensor>&;
using Pair = std::tuple<Tensor, Tensor>;
using Five = std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor>;

Tensor empty_as(X like) { return at::empty_symint(like.sym_sizes(), like.options()); }

Pair run_meta(X q, X k, X v, X log_decay, X beta, Optional positions, Optional state) {
  TORCH_CHECK(q.dim() == 4 && v.dim() == 4 && q.sym_sizes() == k.sym_sizes() &&
                  q.sym_sizes().slice(0, 2) == v.sym_sizes().slice(0, 2) &&
                  v.sym_size(2) % q.sym_size(2) == 0 && q.dtype() == k.dtype() &&
                  q.dtype() == v.dtype(),
              "the delta rule cannot pair queries of ", q.dtype(), q.sym_sizes(), " with keys of ",
              k.dtype(), k.sym_sizes(), " and values of ", v.dtype(), v.sym_sizes());
  for (X gate : {log_decay, beta}) {
    TORCH_CHECK(gate.sym_sizes() == v.sym_sizes().slice(0, 3) && gate.dtype() == at::kFloat,
                "the delta rule needs a float32 decay and beta for each head of the values ",
                v.sym_sizes(), ", not ", gate.dtype(), gate.sym_sizes());
  }
  TORCH_CHECK(!positions || (positions->sym_sizes() == v.sym_sizes().slice(0, 2) &&
                             positions->dtype() == at::kLong),
              "the delta rule needs an int64 position for each of the values ", v.sym_sizes());
  const Tensor last = at::empty_symint({v.sym_size(0), v.sym_size(2), q.sym_size(3), v.sym_size(3)},
                                       beta.options());
  TORCH_CHECK(!state || (state->sym_sizes() == last.sym_sizes() && state->dtype() == at::kFloat),
              "the delta rule needs a float32 state of ", last.sym_sizes());
  return {empty_as(v), last};
}

Five differentiate_meta(X, X q, X k, X v, X log_decay, X beta, Optional, Optional) {
  return {empty_as(q), empty_as(k), empty_as(v), empty_as(log_decay), empty_as(beta)};
}

DeltaRuleInput input_of(X q, X k, X v, X log_decay, X beta, Optional positions, Optional state) {
  TORCH_CHECK(!positions || positions->is_cpu(), "the delta rule needs its positions on the host");
  return {q, k, v, log_decay, beta, positions.value_or(Tensor()), state.value_or(Tensor())};
}

Pair run(X q, X k, X v, X log_decay, X beta, Optional positions, Optional state) {
  const auto [y, last] = run_meta(q, k, v, log_decay, beta, positions, state);
  (is_cpu_float32_or_bfloat16(v) ? run_with_simd : run_batched)(
      input_of(q, k, v, log_decay, beta, positions, state), {y, last});
  return {y, last};
}

Five differentiate(X dy, X q, X k, X v, X log_decay, X beta, Optional positions, Optional state) {
  Five out = differentiate_meta(dy, q, k, v, log_decay, beta, positions, state);
  (is_cpu_float32_or_bfloat16(v) ? differentiate_with_simd : differentiate_batched)(
      input_of(q, k, v, log_decay, beta, positions, state), dy,
      std::make_from_tuple<Gradients>(out));
  return out;
}

Pair call(X q, X k, X v, X log_decay, X beta, Optional positions, Optional state) {
  static const auto op = find_operator<decltype(run)>("switchyard::gated_delta_rule");
  return op.call(q, k, v, log_decay, beta, positions, state);
}

struct DeltaRule : torch::autograd::Function<DeltaRule> {
  static variable_list forward(AutogradContext* context, X q, X k, X v, X log_decay, X beta,
                               Optional positions, Optional state) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [y, last] = call(q, k, v, log_decay, beta, positions, state);
    context->save_for_backward(
        {q, k, v, log_decay, beta, positions.value_or(Tensor()), state.value_or(Tensor())});
    context->mark_non_differentiable({last});
    return {y, last};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op =
        find_operator<decltype(differentiate)>("switchyard::gated_delta_rule_backward");
    const variable_list in = context->get_saved_variables();
    const auto [dq, dk, dv, d_log_decay, d_beta] =
        op.call(grads[0], in[0], in[1], in[2], in[3], in[4], if_defined(in[5]), if_defined(in[6]));
    return {dq, dk, dv, d_log_decay, d_beta, Tensor(), Tensor()};
  }

  static Pair run(X q, X k, X v, X log_decay, X beta, Optional positions, Optional state) {
    const variable_list out = apply(q, k, v, log_decay, beta, positions, state);
    return {out[0], out[1]};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def(
      "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, "
      "Tensor? positions, Tensor? state) -> (Tensor, Tensor)",
      {kPure});
  declare_cost("switchyard::gated_delta_rule", Cost::kMatmul);
  library.impl("gated_delta_rule", dispatch(DispatchKey::CompositeExplicitAutograd, run));
  library.impl("gated_delta_rule", dispatch(DispatchKey::Meta, run_meta));
  library.impl("gated_delta_rule", dispatch(DispatchKey::Autograd, DeltaRule::run));

  library.def(
      "gated_delta_rule_backward(Tensor dy, Tensor q, Tensor k, Tensor v, Tensor log_decay, "
      "Tensor beta, Tensor? positions, Tensor? state) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
      {kPure});
  library.impl("gated_delta_rule_backward",
               dispatch(DispatchKey::CompositeExplicitAutograd, differentiate));
  library.impl("gated_delta_rule_backward", dispatch(DispatchKey::Meta, differentiate_meta));
}

}  // namespace delta_rule

DeltaRuleOutput gated_delta_rule(const DeltaRuleInput& in) {
  return std::make_from_tuple<DeltaRuleOutput>(
      delta_rule::call(in.q_BSGd, in.k_BSGd, in.v_BSHe, in.log_decay_BSH, in.beta_BSH,
                       if_defined(in.positions_BS), if_defined(in.state_BHde)));
}

DeltaRuleOutput reference::gated_delta_rule(const DeltaRuleInput& in) {
  const Tensor v_BSHe = in.v_BSHe.to(at::kFloat);
  const auto for_each_head = [&](const Tensor& x_BSGd) {
    return x_BSGd.to(at::kFloat).repeat_interleave(v_BSHe.size(2) / x_BSGd.size(2), 2);
  };
  const Tensor q_BSHd = for_each_head(in.q_BSGd);
  const Tensor k_BSHd = for_each_head(in.k_BSGd);
  Tensor decay_BSH = in.log_decay_BSH.exp();
  if (in.positions_BS.defined())
    decay_BSH = decay_BSH * (in.positions_BS != 0).unsqueeze(2).to(v_BSHe.device());
  Tensor state_BHde = in.state_BHde.defined()
                          ? in.state_BHde
                          : v_BSHe.new_zeros({v_BSHe.size(0), v_BSHe.size(2), q_BSHd.size(3), 1});
  std::vector<Tensor> results;
  for (int64_t t = 0; t < v_BSHe.size(1); ++t) {
    const auto column = [&](const Tensor& x_BS) { return x_BS.select(1, t).unsqueeze(-1); };
    state_BHde = state_BHde * column(decay_BSH).unsqueeze(-1);
    const Tensor error_BHe = v_BSHe.select(1, t) - (state_BHde * column(k_BSHd)).sum(2);
    state_BHde = state_BHde + column(k_BSHd) * (column(in.beta_BSH) * error_BHe).unsqueeze(2);
    results.push_back((state_BHde * column(q_BSHd)).sum(2));
  }
  return {at::stack(results, 1).to(in.v_BSHe.scalar_type()), state_BHde.detach()};
}

}  // namespace switchyard::kernels
