#include "compile/passes/decompositions.h"

#include <torch/library.h>
#include <torch/version.h>

#include <numbers>
#include <numeric>
#include <ranges>
#include <unordered_map>

#include "compile/shapes/sym_node.h"

namespace switchyard::compile {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

// Lower precisions stay whole: their kernels keep intermediate results in float.
bool is_full_precision(const Tensor& x) {
  return x.scalar_type() == at::kFloat || x.scalar_type() == at::kDouble;
}

bool is_over_rows(const Tensor& x, const c10::IValue& dim) {
  return is_full_precision(x) && x.dim() > 0 && (dim.toInt() == -1 || dim.toInt() == x.dim() - 1) &&
         to_expr(x.sym_size(-1)).range().low > 0;
}

Tensors softmax(Arguments a) {
  if (!is_over_rows(a[0].toTensor(), a[1])) return {};
  const Tensor x = a[0].toTensor().contiguous();
  const Tensor weight = (x - x.amax(-1, true)).exp();
  return {weight / weight.sum(-1, true)};
}

Tensors log_softmax(Arguments a) {
  if (!is_over_rows(a[0].toTensor(), a[1])) return {};
  const Tensor x = a[0].toTensor().contiguous();
  const Tensor shifted = x - x.amax(-1, true);
  return {shifted - shifted.exp().sum(-1, true).log()};
}

Tensors softmax_backward(Arguments a) {
  const Tensor& grad = a[0].toTensor();
  const Tensor& y = a[1].toTensor();
  if (!is_over_rows(y, a[2]) || a[3].toScalarType() != y.scalar_type()) return {};
  return {y * (grad - (grad * y).sum(-1, true))};
}

Tensors log_softmax_backward(Arguments a) {
  const Tensor& grad = a[0].toTensor();
  const Tensor& y = a[1].toTensor();
  if (!is_over_rows(y, a[2]) || a[3].toScalarType() != y.scalar_type()) return {};
  return {grad - y.exp() * grad.sum(-1, true)};
}

// (grad, x, target, weight, reduction, ignore_index, total_weight)
Tensors nll_loss_backward(Arguments a) {
  const Tensor& x = a[1].toTensor();
  const bool weighted = a[3].isTensor() && a[3].toTensor().defined();
  if (x.dim() != 2 || !is_full_precision(x) || weighted) return {};
  Tensor grad = a[0].toTensor();
  if (a[4].toInt() == at::Reduction::Mean) grad = grad / a[6].toTensor();
  const Tensor target = a[2].toTensor().unsqueeze(1);
  const Tensor classes = at::arange(at::Scalar(x.sym_size(1)), target.options());
  const Tensor picked = at::where(target != a[5].toInt(), -grad.reshape({-1, 1}), 0.0);
  return {at::where(classes == target, picked, 0.0)};
}

Tensors small_power(Arguments a) {
  const Tensor& x = a[0].toTensor();
  const at::Scalar exponent = a[1].toScalar();
  if (!x.is_floating_point() || exponent.isSymbolic() || exponent.isComplex()) return {};
  if (exponent.toDouble() == 0.5) return {x.sqrt()};
  if (exponent.toDouble() == -0.5) return {x.rsqrt()};
  if (exponent.toDouble() == 1) return {x.clone()};
  if (exponent.toDouble() == 2) return {x * x};
  if (exponent.toDouble() == 3) return {x * x * x};
  return {};
}

Tensor optional_tensor(const c10::IValue& value) {
  return value.isTensor() ? value.toTensor() : Tensor();
}

bool normalizes_rows(const Tensor& x, const c10::IValue& shape, const Tensors& affine) {
  const auto fits = [&](const Tensor& p) {
    return !p.defined() ||
           (p.dtype() == x.dtype() && p.dim() == 1 && p.sym_size(0) == x.sym_size(-1));
  };
  const std::vector<c10::SymInt> sizes = shape.toSymIntVector();
  return is_over_rows(x, -1) && sizes.size() == 1 && sizes[0] == x.sym_size(-1) &&
         std::ranges::all_of(affine, fits);
}

// (x, shape, weight, bias, eps)
Tensors layer_norm(Arguments a) {
  const Tensor weight = optional_tensor(a[2]);
  const Tensor bias = optional_tensor(a[3]);
  if (!normalizes_rows(a[0].toTensor(), a[1], {weight, bias})) return {};
  const Tensor x = a[0].toTensor().contiguous();
  const Tensor mean = x.mean(-1, true);
  const Tensor centred = x - mean;
  const Tensor scale = at::rsqrt((centred * centred).mean(-1, true) + a[4].toDouble());
  Tensor y = centred * scale;
  if (weight.defined()) y = y * weight;
  return {bias.defined() ? y + bias : y, mean, scale};
}

// (grad, x, shape, mean, scale, weight, bias, which gradients are wanted)
Tensors layer_norm_backward(Arguments a) {
  const Tensor& grad = a[0].toTensor();
  const Tensor& scale = a[4].toTensor();
  const Tensor weight = optional_tensor(a[5]);
  if (!normalizes_rows(a[1].toTensor(), a[2], {weight, optional_tensor(a[6])})) return {};
  const c10::List<bool> wanted = a[7].toBoolList();
  const Tensor unit = (a[1].toTensor() - a[3].toTensor()) * scale;
  const Tensor g = weight.defined() ? grad * weight : grad;
  const auto over_rows = [](const Tensor& t) { return t.sum_to_size_symint({t.sym_size(-1)}); };
  return {wanted[0] ? (g - g.mean(-1, true) - unit * (g * unit).mean(-1, true)) * scale : Tensor(),
          wanted[1] ? over_rows(grad * unit) : Tensor(), wanted[2] ? over_rows(grad) : Tensor()};
}

// gelu(x) = x (1 + f(x)) / 2, with f either erf(x / sqrt(2)) or tanh(k (x + c x^3)).
constexpr double kGeluK = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluC = 0.044715;

Tensor gelu_gate(const Tensor& x, bool by_tanh) {
  return by_tanh ? at::tanh((x + x * x * x * kGeluC) * kGeluK)
                 : at::erf(x * (1 / std::numbers::sqrt2));
}

Tensor widened(const Tensor& x) { return is_full_precision(x) ? x : x.to(at::kFloat); }

bool is_known_gelu(const Tensor& x, const c10::IValue& kind) {
  return x.is_floating_point() && (kind.toStringView() == "none" || kind.toStringView() == "tanh");
}

Tensors gelu(Arguments a) {
  if (!is_known_gelu(a[0].toTensor(), a[1])) return {};
  const Tensor x = widened(a[0].toTensor());
  return {
      (x * 0.5 * (gelu_gate(x, a[1].toStringView() == "tanh") + 1)).to(a[0].toTensor().dtype())};
}

Tensors gelu_backward(Arguments a) {
  if (!is_known_gelu(a[1].toTensor(), a[2])) return {};
  const Tensor x = widened(a[1].toTensor());
  const bool by_tanh = a[2].toStringView() == "tanh";
  const Tensor f = gelu_gate(x, by_tanh);
  const Tensor slope =
      by_tanh ? at::rsub(f * f, 1) * (x * x * (3 * kGeluC) + 1) : at::exp(x * x * -0.5);
  return {(widened(a[0].toTensor()) * ((f + 1 + x * slope * kGeluK) * 0.5))
              .to(a[1].toTensor().dtype())};
}

const std::unordered_map<std::string, Tensors (*)(Arguments)> kDecompositions = {
    {"aten::_log_softmax", log_softmax},
    {"aten::_log_softmax_backward_data", log_softmax_backward},
    {"aten::_softmax", softmax},
    {"aten::_softmax_backward_data", softmax_backward},
    {"aten::gelu", gelu},
    {"aten::gelu_backward", gelu_backward},
    {"aten::native_layer_norm", layer_norm},
    {"aten::native_layer_norm_backward", layer_norm_backward},
    {"aten::nll_loss_backward", nll_loss_backward},
    {"aten::pow.Tensor_Scalar", small_power},
};

// Before a row's first zero, the usual quotient serves. At it, the product skips that zero.
Tensor cumprod_backward(const Tensor& grad, const Tensor& x, int64_t dim, const Tensor& y) {
  if (x.dim() == 0) return grad;
  const auto sum_from_here = [&](const Tensor& z) {
    return (grad * z.conj()).flip(dim).cumsum(dim).flip(dim);
  };
  const Tensor zeros_so_far = (x == 0).cumsum(dim);
  const Tensor is_first_zero = (x == 0) & (zeros_so_far == 1);
  const Tensor at_zero = sum_from_here(x.masked_fill(is_first_zero, 1).cumprod(dim));
  return at::where(zeros_so_far == 0, sum_from_here(y) / x.conj(),
                   at::where(is_first_zero, at_zero, 0));
}

Tensor max_pool1d(const Tensor& x, at::IntArrayRef window, at::IntArrayRef stride,
                  at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  return std::get<0>(at::max_pool1d_with_indices(x, window, stride, padding, dilation, ceil_mode));
}

Tensor take_along_dim(const Tensor& x, const Tensor& indices, std::optional<int64_t> dim) {
  const auto matches = [&](int64_t d) {
    return d == c10::maybe_wrap_dim(*dim, x.dim()) || x.sym_size(d) == indices.sym_size(d);
  };
  if (!dim || x.dim() != indices.dim() ||
      !std::ranges::all_of(std::views::iota(int64_t{0}, x.dim()), matches))
    return at::native::take_along_dim(x, indices, dim);
  return x.gather(*dim, at::where(indices < 0, indices + at::Scalar(x.sym_size(*dim)), indices));
}

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 11
// A batch times one matrix is a single matmul, as is a trained matrix times a batch.
Tensor batched_matmul(const Tensor& a, const Tensor& b) {
  if (std::max(a.dim(), b.dim()) <= 2 || std::min(a.dim(), b.dim()) == 0)
    return at::native::matmul(a, b);
  if (b.dim() == 1) return batched_matmul(a, b.unsqueeze(1)).squeeze(-1);
  if (a.dim() == 1) return batched_matmul(a.unsqueeze(0), b).squeeze(-2);
  if (a.dim() == 2 && a.requires_grad()) return batched_matmul(b.mT(), a.t()).mT().contiguous();

  const auto batch_of = [](const Tensor& x) { return x.sym_sizes().slice(0, x.dim() - 2); };
  const std::vector<c10::SymInt> batch =  // Broadcasting would add a guard that no size is 1.
      std::min(a.dim(), b.dim()) == 2 ? batch_of(a.dim() == 2 ? b : a).vec()
                                      : at::infer_size_symint(batch_of(a), batch_of(b));
  const auto batch_of_matrices = [&](const c10::SymInt& rows, const c10::SymInt& columns) {
    std::vector<c10::SymInt> sizes = batch;
    sizes.insert(sizes.end(), {rows, columns});
    return sizes;
  };
  const c10::SymInt count =
      std::accumulate(batch.begin(), batch.end(), c10::SymInt(1), std::multiplies());
  // In this version, reshape() can leak a symbol, which makes a region seem impure.
  const auto reshaped = [](const Tensor& x, c10::SymIntArrayRef sizes) {
    return (x.is_contiguous_or_false() ? x : x.clone(at::MemoryFormat::Contiguous))
        .view_symint(sizes);
  };
  const auto stacked = [&](const Tensor& x) {
    const Tensor all = x.expand_symint(batch_of_matrices(x.sym_size(-2), x.sym_size(-1)));
    return all.dim() == 3 ? all : reshaped(all, {count, x.sym_size(-2), x.sym_size(-1)});
  };
  const Tensor product = b.dim() == 2 ? reshaped(a, {count * a.sym_size(-2), a.sym_size(-1)}).mm(b)
                                      : stacked(a).bmm(stacked(b));
  return at::_unsafe_view_symint(product, batch_of_matrices(a.sym_size(-2), b.sym_size(-1)));
}

Tensor trace_backward(const Tensor& grad, c10::SymIntArrayRef sizes) {
  const auto indices = [&](size_t d) { return at::arange(at::Scalar(sizes[d]), grad.device()); };
  return at::where(indices(0).unsqueeze(1) == indices(1), grad, 0);
}

// Later versions keep the sizes of these symbolic themselves. See below for the key.
TORCH_LIBRARY_IMPL(aten, AutogradMeta, library) {
  library.impl("matmul", batched_matmul);
  library.impl("trace_backward", trace_backward);
}
#endif

}  // namespace

// LibTorch writes these in terms of other operators, above the tracer, and reads their sizes as
// plain integers on the way. Traced tensors have the Meta key, so they come here instead.
TORCH_LIBRARY_IMPL(aten, AutogradMeta, library) {
  library.impl("cumprod_backward", cumprod_backward);
  library.impl("max_pool1d", max_pool1d);
  library.impl("take_along_dim", take_along_dim);
}

Tensors decompose(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const auto entry = kDecompositions.find(c10::toString(op.operator_name()));
  return entry == kDecompositions.end() ? Tensors() : entry->second(arguments);
}

}  // namespace switchyard::compile
