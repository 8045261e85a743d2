// The optimiser's passes over memory.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels {

using at::Tensor;

// One AdamW update in place, from gradient * gradient_scale. `step` counts from 1. The scale is a
// float32 scalar on the same device; if it is NaN, nothing changes. `rounded`, if it is
// defined, is a bfloat16 copy of the weight, which is updated in the same pass.
void adamw(const Tensor& weight, const Tensor& gradient, const Tensor& mean, const Tensor& variance,
           int64_t step, double lr, double beta1, double beta2, double eps, double weight_decay,
           const Tensor& gradient_scale, const Tensor& rounded = {});

// A float64 scalar whose bits do not depend on the number of threads.
Tensor sum_of_squares(const Tensor& x);

namespace reference {
void adamw(const Tensor& weight, const Tensor& gradient, const Tensor& mean, const Tensor& variance,
           int64_t step, double lr, double beta1, double beta2, double eps, double weight_decay,
           const Tensor& gradient_scale, const Tensor& rounded = {});
Tensor sum_of_squares(const Tensor& x);
}  // namespace reference

}  // namespace switchyard::kernels
