#include "kernels/permute.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "kernels/cpu/simd_dtypes.h"
#include "kernels/gpu/on_gpu.h"
#include "kernels/matmul_parts.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;
using Inverse = const std::optional<Tensor>&;

Tensor gather_rows_result(const Tensor& x, const Tensor& index, Inverse /*inverse*/) {
  TORCH_CHECK(x.dim() == 2 && index.dim() == 1, "gather_rows cannot index ", x.sym_sizes(), " by ",
              index.sym_sizes());
  return at::empty_symint({index.sym_size(0), x.sym_size(1)}, x.options());
}

Tensor sum_rows_result(const Tensor& x, const Tensor& index, c10::SymInt count,
                       Inverse /*inverse*/) {
  TORCH_CHECK(x.dim() == 2 && index.dim() == 1 && x.sym_size(0) == index.sym_size(0),
              "sum_rows needs one index per row of ", x.sym_sizes(), ", not ", index.sym_sizes());
  return at::empty_symint({std::move(count), x.sym_size(1)}, x.options());
}

int64_t rows_per_thread(int64_t width) { return 1 + (1 << 15) / std::max<int64_t>(width, 1); }

Tensor gather_rows_cpu(const Tensor& x, const Tensor& index, Inverse inverse) {
  if (!suits_simd(x)) return reference::gather_rows(x, index);
  Tensor out = gather_rows_result(x, index, inverse);
  const std::vector<int64_t> rows = checked_rows(index, x.size(0));
  const Tensor dense = x.contiguous();
  const simd::Matrix from = matrix_of(dense);
  const simd::ResultMatrix to = result_matrix(out);
  at::parallel_for(0, std::ssize(rows), rows_per_thread(x.size(1)),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t r = begin; r < end; ++r)
                       std::copy_n(from.at(rows[r], 0), to.row_stride, to.at(r, 0));
                   });
  return out;
}

void sum_rows_on_cpu(const Tensor& out, bool adds, const Tensor& x, const Tensor& index) {
  const std::vector<int64_t> rows = checked_rows(index, out.size(0));
  const Tensor dense = (suits_simd(x) ? x : x.to(at::kFloat)).contiguous();
  const simd::Matrix from = matrix_of(dense);
  auto* to = out.data_ptr<float>();
  const int64_t width = x.size(1);
  // A thread owns a range of the output, so no two add to one row and the order is fixed.
  at::parallel_for(0, out.size(0), rows_per_thread(width), [&](int64_t begin, int64_t end) {
    if (!adds) std::fill(to + begin * width, to + end * width, 0.0F);
    for (int64_t r = 0; r < std::ssize(rows); ++r) {
      if (rows[r] < begin || rows[r] >= end) continue;
      float* sum = to + rows[r] * width;
      from.is_bfloat16() ? simd::add_into(sum, from.at<const simd::BFloat16>(r, 0), width)
                         : simd::add_into(sum, from.at<const float>(r, 0), width);
    }
  });
}

bool suits_gpu(const Tensor& x, const Tensor& index) {
  return suits_gpu_kernels(x) && index.scalar_type() == at::kLong;
}

Tensor gather_rows_elsewhere(const Tensor& x, const Tensor& index, Inverse inverse) {
  if (!suits_gpu(x, index)) return reference::gather_rows(x, index);
  Tensor out = gather_rows_result(x, index, inverse);
  on_gpu::gather_rows(out, x.contiguous(), index.contiguous());
  return out;
}

void sum_rows_into(const Tensor& out, bool adds, const Tensor& x, const Tensor& index,
                   c10::SymInt count, Inverse inverse) {
  TORCH_CHECK(!inverse || (inverse->dim() == 2 && inverse->size(0) == count &&
                           inverse->dtype() == at::kLong),
              "sum_rows needs an int64 inverse of ", count, " rows, not ", inverse->dtype(),
              inverse->sizes());
  if (suits_simd_result(out, {count.expect_int(), x.size(1)})) {
    if (is_cpu_float32(out)) return sum_rows_on_cpu(out, adds, x, index);
    const Tensor sums = at::empty_like(out, at::kFloat);
    sum_rows_on_cpu(sums, false, x, index);
    return put_into(out, adds, sums);
  }
  if (suits_gpu(x, index) && out.is_contiguous() &&
      (out.dtype() == at::kFloat || (out.dtype() == x.dtype() && !adds))) {
    return on_gpu::sum_rows(out, adds, x.contiguous(), index.contiguous(),
                            inverse ? inverse->contiguous() : Tensor());
  }
  if (suits_gpu(x, index) && out.dtype() != x.dtype())  // The reference's atomics have no order.
    return put_into(out, adds, sum_rows(x, index, std::move(count), inverse.value_or(Tensor())));
  put_into(out, adds, reference::sum_rows(x.to(at::result_type(x, out)), index, std::move(count)));
}

Tensor sum_rows_kernel(const Tensor& x, const Tensor& index, c10::SymInt count, Inverse inverse) {
  Tensor out = sum_rows_result(x, index, count, inverse);
  sum_rows_into(out, false, x, index, std::move(count), inverse);
  return out;
}

struct GatherRows : torch::autograd::Function<GatherRows> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& index,
                        Inverse inverse) {
    context->save_for_backward({index, inverse.value_or(Tensor())});
    context->saved_data["count"] = x.sym_size(0);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return gather_rows(x, index, inverse.value_or(Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const c10::SymInt count = context->saved_data["count"].toSymInt();
    return {sum_rows(grads[0], saved[0], count, saved[1]), Tensor(), Tensor()};
  }
};

struct SumRows : torch::autograd::Function<SumRows> {
  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& index,
                        const c10::SymInt& count, Inverse inverse) {
    context->save_for_backward({index});
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return sum_rows(x, index, count, inverse.value_or(Tensor()));
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {gather_rows(grads[0], context->get_saved_variables()[0]), Tensor(), Tensor(), Tensor()};
  }
};

Tensor gather_rows_autograd(const Tensor& x, const Tensor& index, Inverse inverse) {
  return GatherRows::apply(x, index, inverse);
}

Tensor sum_rows_autograd(const Tensor& x, const Tensor& index, c10::SymInt count, Inverse inverse) {
  return SumRows::apply(x, index, std::move(count), inverse);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def("gather_rows(Tensor x, Tensor index, Tensor? inverse=None) -> Tensor", {kPure});
  library.impl("gather_rows",
               dispatch(DispatchKey::CompositeExplicitAutograd, gather_rows_elsewhere));
  library.impl("gather_rows", dispatch(DispatchKey::CPU, gather_rows_cpu));
  library.impl("gather_rows", dispatch(DispatchKey::Meta, gather_rows_result));
  library.impl("gather_rows", dispatch(DispatchKey::Autograd, gather_rows_autograd));

  library.def("sum_rows(Tensor x, Tensor index, SymInt count, Tensor? inverse=None) -> Tensor",
              {kPure});
  library.impl("sum_rows", dispatch(DispatchKey::CompositeExplicitAutograd, sum_rows_kernel));
  library.impl("sum_rows", dispatch(DispatchKey::Meta, sum_rows_result));
  library.impl("sum_rows", dispatch(DispatchKey::Autograd, sum_rows_autograd));
  library.def(
      "sum_rows.into(Tensor(a!) out, bool adds, Tensor x, Tensor index, SymInt count, "
      "Tensor? inverse) -> ()");
  library.impl("sum_rows.into", dispatch(DispatchKey::CompositeExplicitAutograd, sum_rows_into));
}

Tensor gather_rows(const Tensor& x_TD, const Tensor& index_R, const Tensor& inverse_TK) {
  static const auto op = find_operator<decltype(gather_rows_result)>("switchyard::gather_rows");
  return op.call(x_TD, index_R, if_defined(inverse_TK));
}

Tensor sum_rows(const Tensor& x_RD, const Tensor& index_R, c10::SymInt count,
                const Tensor& inverse_TK) {
  static const auto op = find_operator<decltype(sum_rows_result)>("switchyard::sum_rows");
  return op.call(x_RD, index_R, std::move(count), if_defined(inverse_TK));
}

Tensor reference::gather_rows(const Tensor& x_TD, const Tensor& index_R) {
  return x_TD.index_select(0, index_R);
}

Tensor reference::sum_rows(const Tensor& x_RD, const Tensor& index_R, c10::SymInt count) {
  const Tensor wide_RD = x_RD.to(at::toOpMathType(x_RD.scalar_type()));
  return sum_rows_result(wide_RD, index_R, std::move(count), {})
      .zero_()
      .index_add_(0, index_R, wide_RD)
      .to(x_RD.scalar_type());
}

}  // namespace switchyard::kernels
