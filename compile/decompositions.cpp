#include "compile/decompositions.h"

#include <unordered_map>

namespace switchyard::compile {
namespace {

using Arguments = c10::ArrayRef<c10::IValue>;

// Lower precisions stay whole: their kernels keep intermediate results in float.
bool is_full_precision(const Tensor& x) {
  return x.scalar_type() == at::kFloat || x.scalar_type() == at::kDouble;
}

bool is_over_rows(const Tensor& x, const c10::IValue& dim) {
  return is_full_precision(x) && x.dim() > 0 && (dim.toInt() == -1 || dim.toInt() == x.dim() - 1) &&
         x.sym_size(-1).maybe_as_int() > 0;
}

Tensor softmax(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (!is_over_rows(x, a[1])) return {};
  const Tensor weight = (x - x.amax(-1, true)).exp();
  return weight / weight.sum(-1, true);
}

Tensor log_softmax(Arguments a) {
  const Tensor& x = a[0].toTensor();
  if (!is_over_rows(x, a[1])) return {};
  const Tensor shifted = x - x.amax(-1, true);
  return shifted - shifted.exp().sum(-1, true).log();
}

Tensor softmax_backward(Arguments a) {
  const Tensor& grad = a[0].toTensor();
  const Tensor& y = a[1].toTensor();
  if (!is_over_rows(y, a[2]) || a[3].toScalarType() != y.scalar_type()) return {};
  return y * (grad - (grad * y).sum(-1, true));
}

Tensor log_softmax_backward(Arguments a) {
  const Tensor& grad = a[0].toTensor();
  const Tensor& y = a[1].toTensor();
  if (!is_over_rows(y, a[2]) || a[3].toScalarType() != y.scalar_type()) return {};
  return grad - y.exp() * grad.sum(-1, true);
}

// (grad, x, target, weight, reduction, ignore_index, total_weight)
Tensor nll_loss_backward(Arguments a) {
  const Tensor& x = a[1].toTensor();
  const bool weighted = a[3].isTensor() && a[3].toTensor().defined();
  if (x.dim() != 2 || !is_full_precision(x) || weighted) return {};
  Tensor grad = a[0].toTensor();
  if (a[4].toInt() == at::Reduction::Mean) grad = grad / a[6].toTensor();
  const Tensor target = a[2].toTensor().unsqueeze(1);
  const Tensor classes = at::arange(at::Scalar(x.sym_size(1)), target.options());
  const Tensor picked = at::where(target != a[5].toInt(), -grad.reshape({-1, 1}), 0.0);
  return at::where(classes == target, picked, 0.0);
}

Tensor small_power(Arguments a) {
  const Tensor& x = a[0].toTensor();
  const at::Scalar exponent = a[1].toScalar();
  if (!x.is_floating_point() || exponent.isSymbolic() || exponent.isComplex()) return {};
  if (exponent.toDouble() == 1) return x.clone();
  if (exponent.toDouble() == 2) return x * x;
  if (exponent.toDouble() == 3) return x * x * x;
  return {};
}

const std::unordered_map<std::string, Tensor (*)(Arguments)> kDecompositions = {
    {"aten::_log_softmax", log_softmax},
    {"aten::_log_softmax_backward_data", log_softmax_backward},
    {"aten::_softmax", softmax},
    {"aten::_softmax_backward_data", softmax_backward},
    {"aten::nll_loss_backward", nll_loss_backward},
    {"aten::pow.Tensor_Scalar", small_power},
};

}  // namespace

Tensor decompose(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const auto entry = kDecompositions.find(c10::toString(op.operator_name()));
  return entry == kDecompositions.end() ? Tensor() : entry->second(arguments);
}

}  // namespace switchyard::compile
