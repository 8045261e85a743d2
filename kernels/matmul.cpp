#include "kernels/matmul.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/cost.h"
#include "kernels/cpu/simd_dtypes.h"
#include "kernels/gpu/on_gpu.h"
#include "kernels/matmul_parts.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Each `_result` checks the operands and allocates the result. Alone, it is the Meta kernel.

void check_mm(const Tensor& a, const Tensor& b, bool may_mix_dtypes) {
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.sym_size(1) == b.sym_size(0) &&
                  (may_mix_dtypes || a.scalar_type() == b.scalar_type()),
              "mm cannot multiply ", a.dtype(), a.sym_sizes(), " by ", b.dtype(), b.sym_sizes());
}

Tensor mm_result(const Tensor& a, const Tensor& b) {
  check_mm(a, b, false);
  return at::empty_symint({a.sym_size(0), b.sym_size(1)}, a.options());
}

Tensor grouped_mm_result(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  check_grouped_mm(x, w, offsets);
  return at::empty_symint({x.sym_size(0), w.sym_size(2)}, x.options());
}

void check_grouped_outer(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && offsets.dim() == 1 &&
                  a.sym_size(0) == b.sym_size(0) && a.scalar_type() == b.scalar_type(),
              "grouped_outer cannot pair the rows of ", a.dtype(), a.sym_sizes(), " and ",
              b.dtype(), b.sym_sizes());
}

Tensor grouped_outer_result(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  check_grouped_outer(a, b, offsets);
  return at::empty_symint({offsets.sym_size(0), a.sym_size(1), b.sym_size(1)}, a.options());
}

Tensor mm_reference(const Tensor& a, const Tensor& b) { return at::mm(a, b); }

void mm_into_kernel(const Tensor& out, bool adds, const Tensor& a, const Tensor& b) {
  check_mm(a, b, true);
  if (!suits_simd_result(out, {a.size(0), b.size(1)}) || !suits_simd(a) || !suits_simd(b)) {
    if (on_gpu::has_mixed_mm(out, a, b)) return on_gpu::mm_into(out, adds, a, b);
    const at::ScalarType widest = at::promote_types(at::result_type(a, b), out.scalar_type());
    return put_into(out, adds, kernels::mm(a.to(widest), b.to(widest)));
  }
  multiply_all(
      {{matrix_of(a), matrix_of(b), result_matrix(out), a.size(0), b.size(1), a.size(1), adds}});
}

Tensor mm_cpu(const Tensor& a, const Tensor& b) {
  if (!suits_simd(a)) return mm_reference(a, b);
  Tensor c = mm_result(a, b);
  mm_into_kernel(c, false, a, b);
  return c;
}

Tensor grouped_mm_cpu(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  if (!suits_simd(x)) return reference::grouped_mm(x, w, offsets);
  Tensor y = grouped_mm_result(x, w, offsets);
  multiply_groups(y, matrix_of(x), w, offsets);
  return y;
}

void grouped_outer_into(const Tensor& out, bool adds, const Tensor& a, const Tensor& b,
                        const Tensor& offsets) {
  check_grouped_outer(a, b, offsets);
  // LibTorch's grouped GEMM has no float32 result, so on a GPU the product is rounded once.
  if (!suits_simd_result(out, {offsets.size(0), a.size(1), b.size(1)}))
    return put_into(out, adds, grouped_outer(a, b, offsets));
  const auto readable = [](const Tensor& x) { return suits_simd(x) ? x : x.to(at::kFloat); };
  multiply_outers(out, adds, matrix_of(readable(a)), matrix_of(readable(b)), a.size(0), offsets);
}

Tensor grouped_outer_cpu(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  if (!suits_simd(a)) return reference::grouped_outer(a, b, offsets);
  Tensor c = grouped_outer_result(a, b, offsets);
  grouped_outer_into(c, false, a, b, offsets);
  return c;
}

Tensor grouped_mm_elsewhere(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  check_grouped_mm(x, w, offsets);
  return on_gpu::has_grouped_gemm(x, w.size(2), w.size(0)) ? on_gpu::grouped_mm(x, w, offsets)
                                                           : reference::grouped_mm(x, w, offsets);
}

Tensor grouped_outer_elsewhere(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  check_grouped_outer(a, b, offsets);
  return on_gpu::has_grouped_gemm(a, b.size(1), offsets.size(0))
             ? on_gpu::grouped_outer(a, b, offsets)
             : reference::grouped_outer(a, b, offsets);
}

// The right operand is nearly always a transposed weight, so both backwards form its gradient
// transposed: it then arrives in the weight's own layout.

struct Mm : torch::autograd::Function<Mm> {
  static Tensor forward(AutogradContext* context, const Tensor& a, const Tensor& b) {
    context->save_for_backward({a, b});
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return kernels::mm(a, b);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    return {context->needs_input_grad(0) ? kernels::mm(grads[0], saved[1].t()) : Tensor(),
            context->needs_input_grad(1) ? kernels::mm(grads[0].t(), saved[0]).t() : Tensor()};
  }
};

struct GroupedMm : torch::autograd::Function<GroupedMm> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& w,
                        const Tensor& offsets) {
    context->save_for_backward({x, w, offsets});
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return grouped_mm(x, w, offsets);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    variable_list out(3);
    if (context->needs_input_grad(0)) out[0] = grouped_mm(grads[0], saved[1].mT(), saved[2]);
    if (context->needs_input_grad(1)) out[1] = grouped_outer(grads[0], saved[0], saved[2]).mT();
    return out;
  }
};

Tensor mm_autograd(const Tensor& a, const Tensor& b) { return Mm::apply(a, b); }

Tensor grouped_mm_autograd(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  return GroupedMm::apply(x, w, offsets);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def("mm(Tensor a, Tensor b) -> Tensor", {kPure});
  declare_cost("switchyard::mm", Cost::kMatmul);
  library.impl("mm", dispatch(DispatchKey::CompositeExplicitAutograd, mm_reference));
  library.impl("mm", dispatch(DispatchKey::CPU, mm_cpu));
  library.impl("mm", dispatch(DispatchKey::Meta, mm_result));
  library.impl("mm", dispatch(DispatchKey::Autograd, mm_autograd));
  library.def("mm.into(Tensor(a!) out, bool adds, Tensor a, Tensor b) -> ()");
  library.impl("mm.into", dispatch(DispatchKey::CompositeExplicitAutograd, mm_into_kernel));

  library.def("grouped_mm(Tensor x, Tensor w, Tensor offsets) -> Tensor", {kPure});
  declare_cost("switchyard::grouped_mm", Cost::kMatmul);
  library.impl("grouped_mm",
               dispatch(DispatchKey::CompositeExplicitAutograd, grouped_mm_elsewhere));
  library.impl("grouped_mm", dispatch(DispatchKey::CPU, grouped_mm_cpu));
  library.impl("grouped_mm", dispatch(DispatchKey::Meta, grouped_mm_result));
  library.impl("grouped_mm", dispatch(DispatchKey::Autograd, grouped_mm_autograd));

  library.def("grouped_outer(Tensor a, Tensor b, Tensor offsets) -> Tensor", {kPure});
  library.impl("grouped_outer",
               dispatch(DispatchKey::CompositeExplicitAutograd, grouped_outer_elsewhere));
  library.impl("grouped_outer", dispatch(DispatchKey::CPU, grouped_outer_cpu));
  library.impl("grouped_outer", dispatch(DispatchKey::Meta, grouped_outer_result));
  library.def(
      "grouped_outer.into(Tensor(a!) out, bool adds, Tensor a, Tensor b, Tensor offsets) -> ()");
  library.impl("grouped_outer.into",
               dispatch(DispatchKey::CompositeExplicitAutograd, grouped_outer_into));
}

Tensor mm(const Tensor& a_MK, const Tensor& b_KN) {
  static const auto op = find_operator<decltype(mm)>("switchyard::mm");
  return op.call(a_MK, b_KN);
}

void mm_into(const Tensor& out_MN, bool adds, const Tensor& a_MK, const Tensor& b_KN) {
  static const auto op = find_operator<decltype(mm_into)>("switchyard::mm", "into");
  op.call(out_MN, adds, a_MK, b_KN);
}

Tensor grouped_mm(const Tensor& x_RK, const Tensor& w_EKN, const Tensor& offsets_E) {
  static const auto op = find_operator<decltype(grouped_mm)>("switchyard::grouped_mm");
  return op.call(x_RK, w_EKN, offsets_E);
}

Tensor grouped_outer(const Tensor& a_RM, const Tensor& b_RN, const Tensor& offsets_E) {
  static const auto op = find_operator<decltype(grouped_outer)>("switchyard::grouped_outer");
  return op.call(a_RM, b_RN, offsets_E);
}

Tensor linear(const Tensor& x, const Tensor& w_NK) {
  if (x.dim() == 2) return kernels::mm(x, w_NK.t());
  std::vector<c10::SymInt> sizes = x.sym_sizes().vec();
  sizes.back() = w_NK.sym_size(0);
  return kernels::mm(x.reshape_symint({-1, x.sym_size(-1)}), w_NK.t()).view_symint(sizes);
}

Tensor reference::grouped_mm(const Tensor& x_RK, const Tensor& w_EKN, const Tensor& offsets_E) {
  Tensor y_RN = grouped_mm_result(x_RK, w_EKN, offsets_E).zero_();
  const std::vector<int64_t> bounds = group_bounds(offsets_E, x_RK.size(0));
  for (int64_t e = 0; e < w_EKN.size(0); ++e) {
    const auto group = [&](const Tensor& rows) { return rows.slice(0, bounds[e], bounds[e + 1]); };
    group(y_RN).copy_(at::mm(group(x_RK), w_EKN[e]));
  }
  return y_RN;
}

Tensor reference::grouped_outer(const Tensor& a_RM, const Tensor& b_RN, const Tensor& offsets_E) {
  Tensor c_EMN = grouped_outer_result(a_RM, b_RN, offsets_E);
  const std::vector<int64_t> bounds = group_bounds(offsets_E, a_RM.size(0));
  for (int64_t e = 0; e < c_EMN.size(0); ++e) {
    const auto group = [&](const Tensor& rows) { return rows.slice(0, bounds[e], bounds[e + 1]); };
    c_EMN[e].copy_(at::mm(group(a_RM).t(), group(b_RN)));
  }
  return c_EMN;
}

}  // namespace switchyard::kernels
