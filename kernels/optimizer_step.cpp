#include "kernels/optimizer_step.h"

#include <ATen/Parallel.h>
#include <torch/library.h>

#include <cmath>
#include <numeric>

#include "kernels/gpu/on_gpu.h"
#include "kernels/registry.h"

namespace switchyard::kernels {
namespace {

constexpr int64_t kChunk = 1 << 15;

bool is_plain(const Tensor& x) {
  return x.scalar_type() == at::kFloat && x.is_contiguous() && (x.is_cpu() || suits_gpu_kernels(x));
}

void adamw_kernel(const Tensor& weight, const Tensor& gradient, const Tensor& mean,
                  const Tensor& variance, int64_t step, double lr, double beta1, double beta2,
                  double eps, double weight_decay, const Tensor& gradient_scale,
                  const std::optional<Tensor>& copy) {
  TORCH_CHECK(gradient_scale.dim() == 0 && gradient_scale.scalar_type() == at::kFloat,
              "adamw needs a float32 scalar to scale the gradient by");
  const Tensor rounded = copy.value_or(Tensor());
  TORCH_CHECK(!copy || (rounded.dtype() == at::kBFloat16 && rounded.is_contiguous() &&
                        rounded.sizes() == weight.sizes() && rounded.device() == weight.device()),
              "adamw needs a contiguous bfloat16 copy of ", weight.toString(), weight.sizes(),
              ", not ", rounded.toString(), rounded.sizes());
  for (const Tensor* operand : {&weight, &gradient, &mean, &variance}) {
    TORCH_CHECK(operand->sizes() == weight.sizes(), "adamw cannot update a weight of shape ",
                weight.sizes(), " from a tensor of shape ", operand->sizes());
    if (!is_plain(*operand) || operand->device() != gradient_scale.device()) {
      return reference::adamw(weight, gradient, mean, variance, step, lr, beta1, beta2, eps,
                              weight_decay, gradient_scale, rounded);
    }
  }
  const auto f = [](double value) { return static_cast<float>(value); };
  const simd::AdamWStep constants{.decay = f(1 - lr * weight_decay),
                                  .beta1 = f(beta1),
                                  .one_minus_beta1 = f(1 - beta1),
                                  .beta2 = f(beta2),
                                  .one_minus_beta2 = f(1 - beta2),
                                  .step_size = f(lr / (1 - std::pow(beta1, step))),
                                  .variance_unbias = f(1 / std::sqrt(1 - std::pow(beta2, step))),
                                  .eps = f(eps)};
  if (!weight.is_cpu())
    return on_gpu::adamw(constants, weight, gradient, mean, variance, gradient_scale, rounded);
  const auto scale = gradient_scale.item<float>();
  if (std::isnan(scale)) return;
  auto* w = weight.data_ptr<float>();
  const auto* g = gradient.const_data_ptr<float>();
  auto* m = mean.data_ptr<float>();
  auto* v = variance.data_ptr<float>();
  auto* r = copy ? static_cast<simd::BFloat16*>(rounded.data_ptr()) : nullptr;
  at::parallel_for(0, weight.numel(), kChunk, [&](int64_t at, int64_t end) {
    simd::adamw(constants, scale, w + at, g + at, m + at, v + at, r ? r + at : nullptr, end - at);
  });
}

Tensor sum_of_squares_kernel(const Tensor& x) {
  if (!is_plain(x)) return reference::sum_of_squares(x);
  if (!x.is_cpu()) return on_gpu::sum_of_squares(x);
  const auto* values = x.const_data_ptr<float>();
  const int64_t count = x.numel();
  std::vector<double> sums((count + kChunk - 1) / kChunk);
  at::parallel_for(0, std::ssize(sums), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      sums[i] = simd::sum_of_squares(values + i * kChunk, std::min(kChunk, count - i * kChunk));
    }
  });
  return at::scalar_tensor(std::accumulate(sums.begin(), sums.end(), 0.0), at::kDouble);
}

}  // namespace

// These run outside regions. The references serve as their Meta kernels.
TORCH_LIBRARY_FRAGMENT(switchyard, library) {
  using c10::DispatchKey;
  using torch::dispatch;
  library.def(
      "adamw(Tensor(a!) weight, Tensor gradient, Tensor(b!) mean, Tensor(c!) variance, int step, "
      "float lr, float beta1, float beta2, float eps, float weight_decay, Tensor gradient_scale, "
      "Tensor(d!)? rounded) -> ()");
  library.impl("adamw", dispatch(DispatchKey::CompositeExplicitAutograd, adamw_kernel));

  library.def("sum_of_squares(Tensor x) -> Tensor");
  library.impl("sum_of_squares",
               dispatch(DispatchKey::CompositeExplicitAutograd, sum_of_squares_kernel));
}

void adamw(const Tensor& weight, const Tensor& gradient, const Tensor& mean, const Tensor& variance,
           int64_t step, double lr, double beta1, double beta2, double eps, double weight_decay,
           const Tensor& gradient_scale, const Tensor& rounded) {
  static const auto op = find_operator<decltype(adamw_kernel)>("switchyard::adamw");
  const at::NoGradGuard no_grad;
  op.call(weight, gradient, mean, variance, step, lr, beta1, beta2, eps, weight_decay,
          gradient_scale, if_defined(rounded));
  weight.unsafeGetTensorImpl()->bump_version();  // A backward that saved the old value must fail.
}

Tensor sum_of_squares(const Tensor& x) {
  static const auto op = find_operator<decltype(sum_of_squares)>("switchyard::sum_of_squares");
  return op.call(x);
}

void reference::adamw(const Tensor& weight, const Tensor& gradient, const Tensor& mean,
                      const Tensor& variance, int64_t step, double lr, double beta1, double beta2,
                      double eps, double weight_decay, const Tensor& gradient_scale,
                      const Tensor& rounded) {
  const Tensor g = gradient * gradient_scale;
  const Tensor m = mean * beta1 + g * (1 - beta1);
  const Tensor v = variance * beta2 + g * g * (1 - beta2);
  const Tensor spread = (v / (1 - std::pow(beta2, step))).sqrt_().add_(eps);
  const Tensor w =
      (weight * (1 - lr * weight_decay)).addcdiv_(m, spread, -lr / (1 - std::pow(beta1, step)));
  const Tensor skip = gradient_scale.isnan();
  weight.copy_(at::where(skip, weight, w));
  if (rounded.defined()) rounded.copy_(weight);
  mean.copy_(at::where(skip, mean, m));
  variance.copy_(at::where(skip, variance, v));
}

Tensor reference::sum_of_squares(const Tensor& x) { return x.to(at::kDouble).square().sum(); }

}  // namespace switchyard::kernels
