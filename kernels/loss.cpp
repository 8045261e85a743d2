#include "kernels/loss.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/cpu/simd_dtypes.h"
#include "kernels/gpu/on_gpu.h"
#include "kernels/matmul.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using X = const Tensor&;

void for_each_row(X logits_TV, const std::function<void(int64_t, float*)>& visit) {
  auto* values = logits_TV.data_ptr<float>();
  const int64_t width = logits_TV.size(1);
  at::parallel_for(0, logits_TV.size(0), 1 + (1 << 14) / width, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) visit(t, values + t * width);
  });
}

// The SIMD loops give float32 logits from bfloat16 operands too.
Tensor logits_of(X x_TD, X w_VD, double cap) {
  Tensor logits_TV;
  if (suits_simd(x_TD)) {
    logits_TV = x_TD.new_empty({x_TD.size(0), w_VD.size(0)}, at::kFloat);
    mm_into(logits_TV, false, x_TD, w_VD.t());
  } else {
    logits_TV = kernels::mm(x_TD, w_VD.t());
  }
  return cap == 0 ? logits_TV : logits_TV.div_(cap).tanh_().mul_(cap);
}

// What tanh gave for each of the capped logits, which the gradient will overwrite.
Tensor keep_tanh(X logits_TV, double cap) { return cap == 0 ? Tensor() : logits_TV / cap; }

// In place: from the gradient of the capped logits to that of the plain ones.
Tensor through_cap(Tensor gradient_TV, X tanh_TV) {
  if (tanh_TV.defined()) at::tanh_backward_out(gradient_TV, gradient_TV, tanh_TV);
  return gradient_TV;
}

// The gradient that `logits_TV` has become, in the dtype of `w` and in the same memory.
Tensor narrowed(X logits_TV, X w) {
  if (logits_TV.dtype() == w.dtype()) return logits_TV;
  const int64_t width = logits_TV.size(1);
  for_each_row(logits_TV, [&](int64_t, float* row) {
    simd::round_into(reinterpret_cast<simd::BFloat16*>(row), row, width);
  });
  return logits_TV.view(at::kBFloat16).narrow(1, 0, width);
}

// Logits that suit the SIMD loops become their softmax.
Tensor log_sums_of(X logits_TV) {
  if (suits_gpu_kernels(logits_TV)) return on_gpu::log_sums(logits_TV);
  if (!is_cpu_float32(logits_TV)) return logits_TV.to(at::kFloat).logsumexp(1);
  Tensor out_T = at::empty({logits_TV.size(0)}, logits_TV.options());
  auto* out = out_T.data_ptr<float>();
  for_each_row(logits_TV,
               [&](int64_t t, float* row) { out[t] = simd::to_softmax(row, logits_TV.size(1)); });
  return out_T;
}

// In place: the softmax, less 1 at the target if that is in the row.
void to_gradient(X logits_TV, bool after_log_sums, X log_sums_T, X targets_T, X is_scored_T) {
  const int64_t width = logits_TV.size(1);
  if (suits_gpu_kernels(logits_TV)) {
    on_gpu::to_loss_gradient(logits_TV, log_sums_T, targets_T, is_scored_T);
  } else if (is_cpu_float32(logits_TV)) {
    const auto* log_sums = log_sums_T.const_data_ptr<float>();
    const auto* targets = targets_T.const_data_ptr<int64_t>();
    const auto* is_scored = is_scored_T.const_data_ptr<bool>();
    for_each_row(logits_TV, [&](int64_t t, float* row) {
      if (!is_scored[t]) return void(std::fill_n(row, width, 0.0F));
      if (!after_log_sums) simd::exp_less(row, width, log_sums[t]);
      if (targets[t] >= 0 && targets[t] < width) row[targets[t]] -= 1;
    });
  } else {
    const Tensor is_target_TV = targets_T.unsqueeze(1) == at::arange(width, targets_T.options());
    const Tensor softmax_TV = (logits_TV - log_sums_T.unsqueeze(1)).exp_();
    logits_TV.copy_(
        at::where(is_scored_T.unsqueeze(1), softmax_TV - is_target_TV.to(at::kFloat), 0));
  }
}

// In place: each row's softmax times its `scales_T`, plus its `peaks_T` at its id.
void to_weighted_gradient(X logits_TV, X log_sums_T, X ids_T, X scales_T, X peaks_T) {
  if (suits_gpu_kernels(logits_TV))
    return on_gpu::to_weighted_gradient(logits_TV, log_sums_T, ids_T, scales_T, peaks_T);
  const auto weigh = [&](X softmax_TV) {
    return softmax_TV.mul_(scales_T.unsqueeze(1))
        .scatter_add_(1, ids_T.unsqueeze(1), peaks_T.unsqueeze(1));
  };
  if (is_cpu_float32(logits_TV)) {
    const auto* log_sums = log_sums_T.const_data_ptr<float>();
    for_each_row(logits_TV, [&](int64_t t, float* row) {
      simd::exp_less(row, logits_TV.size(1), log_sums[t]);
    });
    weigh(logits_TV);
  } else {
    logits_TV.copy_(weigh((logits_TV.to(at::kFloat) - log_sums_T.unsqueeze(1)).exp_()));
  }
}

void check_labels(X x, X labels) {
  TORCH_CHECK(
      labels.dim() == 1 && labels.sym_size(0) == x.sym_size(0) && labels.dtype() == at::kLong,
      "the loss head needs one int64 label per row of ", x.sym_sizes(), ", not ", labels.dtype(),
      labels.sym_sizes());
}

// Room for the gradients of x and, in float32, of w. One that is not wanted is empty.
std::tuple<Tensor, Tensor> empty_gradients(X x, X w, bool wants_x, bool wants_w) {
  const auto gradient = [](bool wanted, X like, at::ScalarType type) {
    return wanted ? at::empty_symint(like.sym_sizes(), like.options().dtype(type))
                  : at::empty({0}, like.options());
  };
  return {gradient(wants_x, x, x.scalar_type()), gradient(wants_w, w, at::kFloat)};
}

void check_shapes(X x, X w) {
  TORCH_CHECK(
      x.dim() == 2 && w.dim() == 2 && x.sym_size(1) == w.sym_size(1) && x.dtype() == w.dtype(),
      "the loss head cannot multiply ", x.dtype(), x.sym_sizes(), " by the transpose of ",
      w.dtype(), w.sym_sizes());
}

Tensor log_sums_meta(X x, X w, double /*cap*/ = 0) {
  check_shapes(x, w);
  return at::empty_symint({x.sym_size(0)}, x.options().dtype(at::kFloat));
}

Tensor log_sums_kernel(X x_TD, X w_VD, double cap) {
  Tensor out_T = log_sums_meta(x_TD, w_VD);
  const int64_t chunk = head_chunk(w_VD.size(0), x_TD.is_cpu());
  for (int64_t start = 0; start < x_TD.size(0); start += chunk) {
    out_T.slice(0, start, start + chunk)
        .copy_(log_sums_of(logits_of(x_TD.slice(0, start, start + chunk), w_VD, cap)));
  }
  return out_T;
}

// Each token's loss, and the gradients of their sum.
using Results = std::tuple<Tensor, Tensor, Tensor>;

Results loss_meta(X x, X w, X labels, const std::optional<Tensor>&, int64_t, int64_t, int64_t,
                  int64_t, double, bool wants_x, bool wants_w) {
  check_labels(x, labels);
  const auto [dx, dw] = empty_gradients(x, w, wants_x, wants_w);
  return {log_sums_meta(x, w), dx, dw};
}

Results loss_kernel(X x_TD, X w_VD, X labels_T, const std::optional<Tensor>& given_log_sums_T,
                    int64_t ignored, int64_t first_id, int64_t parts, int64_t chunk, double cap,
                    bool wants_x, bool wants_w) {
  auto [loss_T, dx_TD, dw_VD] =
      loss_meta(x_TD, w_VD, labels_T, {}, 0, 0, 0, 0, cap, wants_x, wants_w);
  if (chunk == 0) chunk = head_chunk(w_VD.size(0), x_TD.is_cpu());
  const Tensor is_scored_T = labels_T != ignored;
  const Tensor targets_T = labels_T - first_id;
  // With the whole vocabulary here, a label outside it must fail in gather().
  const Tensor index_T =
      parts == 1 ? targets_T * is_scored_T : targets_T.clamp(0, w_VD.size(0) - 1);
  if (x_TD.size(0) == 0) dw_VD.zero_();
  for (int64_t start = 0; start < x_TD.size(0); start += chunk) {
    const auto own = [&](X all) { return all.slice(0, start, start + chunk); };
    const Tensor logits = logits_of(own(x_TD), w_VD, cap);
    const Tensor tanh_TV = keep_tanh(logits, cap);
    const Tensor right = logits.gather(1, own(index_T).unsqueeze(1)).squeeze(1);
    const Tensor log_sums =
        given_log_sums_T ? own(*given_log_sums_T).contiguous() : log_sums_of(logits);
    own(loss_T).copy_(log_sums / parts - at::where(own(index_T) == own(targets_T), right, 0));
    if (!wants_x && !wants_w) continue;
    to_gradient(logits, !given_log_sums_T, log_sums, own(targets_T), own(is_scored_T));
    const Tensor gradient = narrowed(through_cap(logits, tanh_TV), w_VD);
    if (wants_x) mm_into(own(dx_TD), false, gradient, w_VD);
    if (wants_w) mm_into(dw_VD, start > 0, gradient.t(), own(x_TD));
  }
  return {loss_T.masked_fill_(~is_scored_T, 0), dx_TD, dw_VD};
}

struct HeadLoss : torch::autograd::Function<HeadLoss> {
  static Tensor forward(AutogradContext* context, X x, X w, X labels, const HeadOptions& options,
                        bool with_gradients) {
    static const auto op = find_operator<decltype(loss_meta)>("switchyard::head_loss");
    const auto& [ignored, first_id, log_sums, parts, chunk, cap] = options;
    const bool wants_x = with_gradients && x.requires_grad();
    const bool wants_w = with_gradients && w.requires_grad();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [loss_T, dx, dw] = op.call(x, w, labels, if_defined(log_sums), ignored, first_id,
                                          parts, chunk, cap, wants_x, wants_w);
    context->save_for_backward({wants_x ? dx : Tensor(), wants_w ? dw : Tensor()});
    return loss_T.sum();
  }

  // The factor stays float32: rounded to 16 bits, it would scale every gradient of the model.
  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    variable_list out = context->get_saved_variables();
    for (Tensor& gradient : out) {
      if (gradient.defined()) gradient = (gradient.to(at::kFloat) * grads[0]).to(gradient.dtype());
    }
    out.resize(5);
    return out;
  }
};

Tensor summed_head_loss(X x, X w, X labels, const std::optional<Tensor>& log_sums, int64_t ignored,
                        int64_t first_id, int64_t parts, int64_t chunk, double cap) {
  const HeadOptions options{ignored, first_id, log_sums.value_or(Tensor()), parts, chunk, cap};
  return HeadLoss::apply(x, w, labels, options, at::GradMode::is_enabled());
}

std::tuple<Tensor, Tensor> log_probs_meta(X x, X w, X ids, int64_t, double) {
  check_labels(x, ids);
  return {log_sums_meta(x, w), log_sums_meta(x, w)};
}

std::tuple<Tensor, Tensor> log_probs_kernel(X x_TD, X w_VD, X ids_T, int64_t chunk, double cap) {
  const auto [log_probs_T, log_sums_T] = log_probs_meta(x_TD, w_VD, ids_T, chunk, cap);
  if (chunk == 0) chunk = head_chunk(w_VD.size(0), x_TD.is_cpu());
  for (int64_t start = 0; start < x_TD.size(0); start += chunk) {
    const auto own = [&](X all) { return all.slice(0, start, start + chunk); };
    const Tensor logits = logits_of(own(x_TD), w_VD, cap);
    own(log_probs_T).copy_(logits.gather(1, own(ids_T).unsqueeze(1)).squeeze(1));
    own(log_sums_T).copy_(log_sums_of(logits));
  }
  return {log_probs_T.sub_(log_sums_T), log_sums_T};
}

std::tuple<Tensor, Tensor> log_probs_backward_meta(X x, X w, X, X, X, X, int64_t, double,
                                                   bool wants_x, bool wants_w) {
  return empty_gradients(x, w, wants_x, wants_w);
}

// A log-sum's gradient is the softmax, and a log-probability's is 1 at the id less the softmax.
std::tuple<Tensor, Tensor> log_probs_backward_kernel(X x_TD, X w_VD, X ids_T, X log_sums_T,
                                                     X d_log_probs_T, X d_log_sums_T, int64_t chunk,
                                                     double cap, bool wants_x, bool wants_w) {
  const auto [dx_TD, dw_VD] = empty_gradients(x_TD, w_VD, wants_x, wants_w);
  if (chunk == 0) chunk = head_chunk(w_VD.size(0), x_TD.is_cpu());
  if (x_TD.size(0) == 0) dw_VD.zero_();
  const Tensor scales_T = d_log_sums_T - d_log_probs_T;
  for (int64_t start = 0; start < x_TD.size(0); start += chunk) {
    const auto own = [&](X all) { return all.slice(0, start, start + chunk); };
    const Tensor logits = logits_of(own(x_TD), w_VD, cap);
    const Tensor tanh_TV = keep_tanh(logits, cap);
    to_weighted_gradient(logits, own(log_sums_T).contiguous(), own(ids_T).contiguous(),
                         own(scales_T).contiguous(), own(d_log_probs_T).contiguous());
    const Tensor gradient = narrowed(through_cap(logits, tanh_TV), w_VD);
    if (wants_x) mm_into(own(dx_TD), false, gradient, w_VD);
    if (wants_w) mm_into(dw_VD, start > 0, gradient.t(), own(x_TD));
  }
  return {dx_TD, dw_VD};
}

std::tuple<Tensor, Tensor> call_log_probs(X x, X w, X ids, int64_t chunk, double cap) {
  static const auto op = find_operator<decltype(log_probs_meta)>("switchyard::head_log_probs");
  return op.call(x, w, ids, chunk, cap);
}

struct HeadLogProbs : torch::autograd::Function<HeadLogProbs> {
  static variable_list forward(AutogradContext* context, X x, X w, X ids, int64_t chunk,
                               double cap) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const auto [log_probs, log_sums] = call_log_probs(x, w, ids, chunk, cap);
    context->save_for_backward({x, w, ids, log_sums});
    context->saved_data["chunk"] = chunk;
    context->saved_data["cap"] = cap;
    return {log_probs, log_sums};
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op =
        find_operator<decltype(log_probs_backward_meta)>("switchyard::head_log_probs_backward");
    const variable_list saved = context->get_saved_variables();
    const bool wants_x = context->needs_input_grad(0);
    const bool wants_w = context->needs_input_grad(1);
    const auto [dx, dw] = op.call(saved[0], saved[1], saved[2], saved[3], grads[0], grads[1],
                                  context->saved_data["chunk"].toInt(),
                                  context->saved_data["cap"].toDouble(), wants_x, wants_w);
    return {wants_x ? dx : Tensor(), wants_w ? dw : Tensor(), Tensor(), Tensor(), Tensor()};
  }

  static std::tuple<Tensor, Tensor> call(X x, X w, X ids, int64_t chunk, double cap) {
    const variable_list results = apply(x, w, ids, chunk, cap);
    return {results[0], results[1]};
  }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def("head_log_sums(Tensor x, Tensor w, float cap) -> Tensor", {kPure});
  library.impl("head_log_sums", dispatch(DispatchKey::CompositeExplicitAutograd, log_sums_kernel));
  library.impl("head_log_sums", dispatch(DispatchKey::Meta, log_sums_meta));

  library.def(
      "head_loss(Tensor x, Tensor w, Tensor labels, Tensor? log_sums, int ignored, int first_id, "
      "int parts, int chunk, float cap, bool wants_x, bool wants_w) -> (Tensor, Tensor, Tensor)",
      {kPure});
  library.impl("head_loss", dispatch(DispatchKey::CompositeExplicitAutograd, loss_kernel));
  library.impl("head_loss", dispatch(DispatchKey::Meta, loss_meta));

  library.def(
      "head_log_probs(Tensor x, Tensor w, Tensor ids, int chunk, float cap) -> (Tensor, Tensor)",
      {kPure});
  library.impl("head_log_probs",
               dispatch(DispatchKey::CompositeExplicitAutograd, log_probs_kernel));
  library.impl("head_log_probs", dispatch(DispatchKey::Meta, log_probs_meta));
  library.impl("head_log_probs", dispatch(DispatchKey::Autograd, HeadLogProbs::call));

  library.def(
      "head_log_probs_backward(Tensor x, Tensor w, Tensor ids, Tensor log_sums, "
      "Tensor d_log_probs, Tensor d_log_sums, int chunk, float cap, bool wants_x, bool wants_w) -> "
      "(Tensor, Tensor)",
      {kPure});
  library.impl("head_log_probs_backward",
               dispatch(DispatchKey::CompositeExplicitAutograd, log_probs_backward_kernel));
  library.impl("head_log_probs_backward", dispatch(DispatchKey::Meta, log_probs_backward_meta));

  // A region can record an autograd function only as a part of an operator.
  library.def(
      "summed_head_loss(Tensor x, Tensor w, Tensor labels, Tensor? log_sums, int ignored, "
      "int first_id, int parts, int chunk, float cap) -> Tensor",
      summed_head_loss);
}

// Each chunk adds to the whole of w's gradient, so it must be long enough to pay for that.
int64_t head_chunk(int64_t rows, bool is_on_cpu) {
  const int64_t fewest = is_on_cpu ? 512 : 1024;
  const int64_t logits = is_on_cpu ? 1 << 21 : 1 << 29;
  return std::max<int64_t>(logits / std::max<int64_t>(rows, 1) / fewest, 1) * fewest;
}

Tensor head_loss(const Tensor& x_TD, const Tensor& w_VD, const Tensor& labels_T,
                 const HeadOptions& options) {
  static const auto op = find_operator<decltype(summed_head_loss)>("switchyard::summed_head_loss");
  const auto& [ignored, first_id, log_sums_T, parts, chunk, cap] = options;
  return op.call(x_TD, w_VD, labels_T, if_defined(log_sums_T), ignored, first_id, parts, chunk,
                 cap);
}

Tensor head_log_sums(const Tensor& x_TD, const Tensor& w_VD, double cap) {
  static const auto op = find_operator<decltype(head_log_sums)>("switchyard::head_log_sums");
  return op.call(x_TD.detach(), w_VD.detach(), cap);
}

LogProbs head_log_probs(const Tensor& x_TD, const Tensor& w_VD, const Tensor& ids_T, int64_t chunk,
                        double cap) {
  const auto [log_probs_T, log_sums_T] = call_log_probs(x_TD, w_VD, ids_T, chunk, cap);
  return {log_probs_T, log_sums_T};
}

LogProbs reference::head_log_probs(const Tensor& x_TD, const Tensor& w_VD, const Tensor& ids_T,
                                   double cap) {
  const Tensor logits_TV = soft_capped(kernels::linear(x_TD, w_VD).to(at::kFloat), cap);
  return {logits_TV.log_softmax(1).gather(1, ids_T.unsqueeze(1)).squeeze(1),
          logits_TV.logsumexp(1)};
}

Tensor reference::head_loss(const Tensor& x_TD, const Tensor& w_VD, const Tensor& labels_T,
                            int64_t ignored, double cap) {
  return at::cross_entropy_loss(soft_capped(kernels::linear(x_TD, w_VD).to(at::kFloat), cap),
                                labels_T, /*weight=*/{}, at::Reduction::Sum, ignored);
}

}  // namespace switchyard::kernels
