#include "kernels/recurrent/causal_conv.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/cpu/simd_conv.h"
#include "kernels/cpu/simd_dtypes.h"
#include "kernels/gpu/on_gpu.h"
#include "kernels/gpu/pinned.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace conv {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using X = const Tensor&;
using Optional = const std::optional<Tensor>&;

// Each run of so many tokens has its own sum for the weights, so no result depends on the threads.
constexpr int64_t kRun = 128;

Tensor convolve_meta(X x, X w, Optional positions) {
  TORCH_CHECK(x.dim() == 3 && w.dim() == 2 && x.sym_size(2) == w.sym_size(0) &&
                  w.sym_size(1) >= 1 && w.sym_size(1) <= kMostConvTaps,
              "a causal convolution of ", x.sym_sizes(), " needs up to ", kMostConvTaps,
              " taps for each channel, not ", w.sym_sizes());
  TORCH_CHECK(!positions || (positions->sym_sizes() == x.sym_sizes().slice(0, 2) &&
                             positions->dtype() == at::kLong),
              "a causal convolution needs an int64 position for each token of ", x.sym_sizes());
  return at::empty_symint(x.sym_sizes(), x.options());
}

std::tuple<Tensor, Tensor> differentiate_meta(X, X x, X w, Optional positions) {
  return {convolve_meta(x, w, positions), at::empty_symint(w.sym_sizes(), w.options())};
}

// As the loops take them: all sequences as one, in which x may be some columns of a wider matrix.
struct Operands {
  Operands(X x, X w, Optional positions)
      : x_TC((x.stride(2) == 1 ? x : x.contiguous()).flatten(0, 1)),
        w_KC(w.to(at::kFloat).t().contiguous()) {
    TORCH_CHECK(is_cpu_float32_or_bfloat16(x) || suits_gpu_kernels(x),
                "a causal convolution cannot take ", x.toString());
    Tensor seen_BS = at::arange(x.size(1), at::kLong).expand({x.size(0), -1});
    if (positions) seen_BS = at::minimum(seen_BS, *positions);
    seen_T = queue_copy(seen_BS.clamp_max(w.size(1) - 1).flatten(), x.device());
  }

  int64_t runs() const { return at::divup(x_TC.size(0), kRun); }

  void for_each_run(const std::function<void(const simd::Convolution&, int64_t)>& visit) const {
    const int64_t tokens = x_TC.size(0);
    at::parallel_for(0, runs(), 1, [&](int64_t begin, int64_t end) {
      for (int64_t run = begin; run < end; ++run) {
        visit({x_TC.const_data_ptr(), x_TC.stride(0), x_TC.scalar_type() == at::kBFloat16,
               w_KC.const_data_ptr<float>(), seen_T.const_data_ptr<int64_t>(), w_KC.size(0),
               w_KC.size(1), tokens, run * kRun, std::min((run + 1) * kRun, tokens)},
              run);
      }
    });
  }

  Tensor x_TC;
  Tensor w_KC;
  Tensor seen_T;  // How many earlier tokens each one sees.
};

Tensor convolve(X x, X w, Optional positions) {
  Tensor y = convolve_meta(x, w, positions);
  const Operands in(x, w, positions);
  if (x.is_cpu()) {
    in.for_each_run([&](const auto& run, int64_t) { simd::convolve(run, y.data_ptr()); });
  } else {
    on_gpu::convolve(y, in.x_TC, in.w_KC, in.seen_T);
  }
  return y;
}

std::tuple<Tensor, Tensor> differentiate(X grad, X x, X w, Optional positions) {
  const Tensor dx = convolve_meta(x, w, positions);
  const Tensor dy = grad.contiguous();
  const Operands in(x, w, positions);
  const Tensor dw_NKC = at::zeros({in.runs(), w.size(1), w.size(0)}, in.w_KC.options());
  if (x.is_cpu()) {
    auto* dw = dw_NKC.data_ptr<float>();
    in.for_each_run([&](const auto& run, int64_t index) {
      simd::differentiate_convolution(run, dy.const_data_ptr(), dx.data_ptr(),
                                      dw + index * w.numel());
    });
  } else {
    on_gpu::differentiate_convolution(dx, dw_NKC, dy, in.x_TC, in.w_KC, in.seen_T, kRun);
  }
  return {dx, at::empty(w.sizes(), w.options()).copy_(dw_NKC.sum(0).t())};
}

Tensor call(X x, X w, Optional positions) {
  static const auto op = find_operator<decltype(convolve)>("switchyard::causal_conv_silu");
  return op.call(x, w, positions);
}

struct CausalConv : torch::autograd::Function<CausalConv> {
  static Tensor forward(AutogradContext* context, X x, X w, Optional positions) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({x, w, positions.value_or(Tensor())});
    return call(x, w, positions);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const auto op =
        find_operator<decltype(differentiate)>("switchyard::causal_conv_silu_backward");
    const variable_list in = context->get_saved_variables();
    const auto [dx, dw] = op.call(grads[0], in[0], in[1], if_defined(in[2]));
    return {dx, dw, Tensor()};
  }

  static Tensor run(X x, X w, Optional positions) { return apply(x, w, positions); }
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def("causal_conv_silu(Tensor x, Tensor w, Tensor? positions) -> Tensor", {kPure});
  library.impl("causal_conv_silu", dispatch(DispatchKey::CompositeExplicitAutograd, convolve));
  library.impl("causal_conv_silu", dispatch(DispatchKey::Meta, convolve_meta));
  library.impl("causal_conv_silu", dispatch(DispatchKey::Autograd, CausalConv::run));

  library.def(
      "causal_conv_silu_backward(Tensor grad, Tensor x, Tensor w, Tensor? positions) -> "
      "(Tensor, Tensor)",
      {kPure});
  library.impl("causal_conv_silu_backward",
               dispatch(DispatchKey::CompositeExplicitAutograd, differentiate));
  library.impl("causal_conv_silu_backward", dispatch(DispatchKey::Meta, differentiate_meta));
}

}  // namespace conv

Tensor causal_conv_silu(const Tensor& x_BSC, const Tensor& w_CK, const Tensor& positions_BS) {
  // A CPU has no loops for float16.
  if (x_BSC.scalar_type() == at::kHalf)
    return causal_conv_silu(x_BSC.to(at::kFloat), w_CK, positions_BS).to(at::kHalf);
  return conv::call(x_BSC, w_CK, if_defined(positions_BS));
}

Tensor reference::causal_conv_silu(const Tensor& x_BSC, const Tensor& w_CK,
                                   const Tensor& positions_BS) {
  Tensor y_BSC = at::zeros_like(x_BSC, at::kFloat);
  for (int64_t back = 0; back < w_CK.size(1); ++back) {
    Tensor earlier_BSC =
        at::constant_pad_nd(x_BSC.to(at::kFloat), {0, 0, back, 0}).slice(1, 0, x_BSC.size(1));
    if (positions_BS.defined())
      earlier_BSC = earlier_BSC * (positions_BS >= back).unsqueeze(2).to(x_BSC.device());
    y_BSC = y_BSC + earlier_BSC * w_CK.to(at::kFloat).select(1, -1 - back);
  }
  return at::silu(y_BSC).to(x_BSC.scalar_type());
}

}  // namespace switchyard::kernels
