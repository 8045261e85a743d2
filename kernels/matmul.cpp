#include "kernels/matmul.h"

#include <ATen/Parallel.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <atomic>

#include "base/log.h"
#include "kernels/on_gpu.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Each `_result` checks the operands and allocates the result. Alone, it is the Meta kernel.

Tensor mm_result(const Tensor& a, const Tensor& b) {
  TORCH_CHECK(a.dim() == 2 && b.dim() == 2 && a.sym_size(1) == b.sym_size(0) &&
                  a.scalar_type() == b.scalar_type(),
              "mm cannot multiply ", a.dtype(), a.sym_sizes(), " by ", b.dtype(), b.sym_sizes());
  return at::empty_symint({a.sym_size(0), b.sym_size(1)}, a.options());
}

void check_grouped_mm(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  TORCH_CHECK(x.dim() == 2 && w.dim() == 3 && offsets.dim() == 1 &&
                  x.sym_size(1) == w.sym_size(1) && w.sym_size(0) == offsets.sym_size(0) &&
                  x.scalar_type() == w.scalar_type(),
              "grouped_mm cannot multiply ", x.dtype(), x.sym_sizes(), " by ", w.dtype(),
              w.sym_sizes(), " with offsets ", offsets.sym_sizes());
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

// 0, then the end of each group.
std::vector<int64_t> group_bounds(const Tensor& offsets, int64_t rows) {
  TORCH_CHECK(offsets.scalar_type() == at::kInt, "offsets must be int32, not ", offsets.dtype());
  const Tensor host = offsets.cpu().contiguous();
  std::vector<int64_t> bounds{0};
  bounds.insert(bounds.end(), host.const_data_ptr<int32_t>(),
                host.const_data_ptr<int32_t>() + host.numel());
  TORCH_CHECK(std::ranges::is_sorted(bounds) && bounds.back() <= rows,
              "offsets must rise from 0 to at most ", rows, ", not ", at::IntArrayRef(bounds));
  return bounds;
}

// The last two dimensions of `tensor`, in matrix `index` if it has three.
simd::Matrix matrix_of(const Tensor& tensor, int64_t index = 0) {
  return {tensor.const_data_ptr<float>() + index * tensor.stride(0), tensor.stride(-2),
          tensor.stride(-1)};
}

int64_t work_of(const simd::Product& p) { return p.m * p.n * std::max<int64_t>(p.k, 1); }

// Halves a product until no piece exceeds `limit`. Never along k: that would reorder the sums.
void split(simd::Product p, int64_t limit, std::vector<simd::Product>& pieces) {
  constexpr int64_t kSmallestSide = 128;  // Below this, packing outweighs the balance gained.
  if (work_of(p) <= limit || std::max(p.m, p.n) < kSmallestSide) {
    if (work_of(p) > 0) pieces.push_back(p);
    return;
  }
  const bool by_rows = p.m > p.n;
  const int64_t rows = by_rows ? (p.m / 2 + 5) / 6 * 6 : 0;
  const int64_t columns = by_rows ? 0 : (p.n / 2 + 31) / 32 * 32;
  simd::Product first = p;
  (by_rows ? first.m : first.n) = rows + columns;
  split(first, limit, pieces);
  split({p.a.from(rows, 0), p.b.from(0, columns), p.c + rows * p.c_stride + columns, p.c_stride,
         p.m - rows, p.n - columns, p.k},
        limit, pieces);
}

// Threads draw pieces from one queue, largest first, which evens out skewed expert loads.
void multiply_all(const std::vector<simd::Product>& products) {
  constexpr int64_t kWorkPerThread = 1 << 18;
  int64_t total = 0;
  for (const simd::Product& product : products) total += work_of(product);
  const int64_t threads = std::clamp<int64_t>(total / kWorkPerThread, 1, at::get_num_threads());

  std::vector<simd::Product> pieces;
  const int64_t limit = threads == 1 ? total : total * 3 / (5 * threads);
  for (const simd::Product& product : products) split(product, limit, pieces);
  std::ranges::stable_sort(pieces, std::greater(), work_of);
  std::atomic<size_t> next = 0;
  at::parallel_for(0, threads, 1, [&](int64_t, int64_t) {
    for (size_t i = next++; i < pieces.size(); i = next++) simd::multiply(pieces[i]);
  });
}

Tensor mm_reference(const Tensor& a, const Tensor& b) { return at::mm(a, b); }

Tensor mm_cpu(const Tensor& a, const Tensor& b) {
  if (a.scalar_type() != at::kFloat) return mm_reference(a, b);
  Tensor c = mm_result(a, b);
  multiply_all({{matrix_of(a), matrix_of(b), c.data_ptr<float>(), c.size(1), c.size(0), c.size(1),
                 a.size(1)}});
  return c;
}

Tensor grouped_mm_cpu(const Tensor& x, const Tensor& w, const Tensor& offsets) {
  if (x.scalar_type() != at::kFloat) return reference::grouped_mm(x, w, offsets);
  Tensor y = grouped_mm_result(x, w, offsets);
  const std::vector<int64_t> bounds = group_bounds(offsets, x.size(0));
  const int64_t n = y.size(1);
  auto* out = y.data_ptr<float>();
  std::vector<simd::Product> products;
  products.reserve(w.size(0));
  for (int64_t e = 0; e < w.size(0); ++e) {
    products.push_back({matrix_of(x).from(bounds[e], 0), matrix_of(w, e), out + bounds[e] * n, n,
                        bounds[e + 1] - bounds[e], n, x.size(1)});
  }
  multiply_all(products);
  std::fill(out + bounds.back() * n, out + y.numel(), 0.0F);
  return y;
}

Tensor grouped_outer_cpu(const Tensor& a, const Tensor& b, const Tensor& offsets) {
  if (a.scalar_type() != at::kFloat) return reference::grouped_outer(a, b, offsets);
  Tensor c = grouped_outer_result(a, b, offsets);
  const std::vector<int64_t> bounds = group_bounds(offsets, a.size(0));
  const simd::Matrix a_transposed = matrix_of(a.t());
  const int64_t m = c.size(1);
  const int64_t n = c.size(2);
  std::vector<simd::Product> products;
  products.reserve(c.size(0));
  for (int64_t e = 0; e < c.size(0); ++e) {
    products.push_back({a_transposed.from(0, bounds[e]), matrix_of(b).from(bounds[e], 0),
                        c.data_ptr<float>() + e * m * n, n, m, n, bounds[e + 1] - bounds[e]});
  }
  multiply_all(products);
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
  library.impl("mm", dispatch(DispatchKey::CompositeExplicitAutograd, mm_reference));
  library.impl("mm", dispatch(DispatchKey::CPU, mm_cpu));
  library.impl("mm", dispatch(DispatchKey::Meta, mm_result));
  library.impl("mm", dispatch(DispatchKey::Autograd, mm_autograd));

  library.def("grouped_mm(Tensor x, Tensor w, Tensor offsets) -> Tensor", {kPure});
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
}

Tensor mm(const Tensor& a_MK, const Tensor& b_KN) {
  static const auto op = find_operator<decltype(mm)>("switchyard::mm");
  return op.call(a_MK, b_KN);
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

double measure_peak_flops() {
  const int64_t threads = at::get_num_threads();
  double best = 0;
  for (int attempt = 0; attempt < 8; ++attempt) {
    std::atomic<double> flops = 0;
    const log::Stopwatch watch;
    at::parallel_for(0, threads, 1,
                     [&](int64_t, int64_t) { flops += simd::burn_flops(2'000'000); });
    best = std::max(best, flops / watch.seconds());
  }
  return best;
}

}  // namespace switchyard::kernels
