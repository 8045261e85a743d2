// Steps of a forward pass that neither autograd nor a trace can see, so they cost one call each. On
// a single token, the dozen ATen operators of a norm take longer than reading a layer's matrix.
// Their references are the layers' own ATen code, which runs wherever suits() says no.
#pragma once

#include <ATen/ATen.h>

namespace switchyard::kernels::unrecorded {

using at::Tensor;

// Whether this thread is in c10::InferenceMode, with nothing that intercepts operators, and these
// are contiguous float32 on a CPU. The functions below need that unless they say otherwise.
bool suits(std::initializer_list<std::reference_wrapper<const Tensor>> tensors);

Tensor rms_norm(const Tensor& x, const Tensor& gain_D, double eps);
// With the tables of models::Rope, for P = S or B * S positions.
Tensor rotate(const Tensor& x_BSHd, const Tensor& cos_P, const Tensor& sin_P);
Tensor add_scaled(const Tensor& a, const Tensor& b, double scale);  // a + scale b, of one shape.
Tensor swiglu(const Tensor& gate, const Tensor& up);  // silu(gate) up, of any tensors.
Tensor log_sum_exp(const Tensor& x_TV);               // [T]. NaN where a value is not finite.

// The attention of one query to all of N keys, as [B, 1, H * e]. Keys and values need only be dense
// in their last dimension. `sinks_H` may be undefined.
Tensor attend(const Tensor& q_B1Hd, const Tensor& k_BNGd, const Tensor& v_BNGe, double scale,
              const Tensor& sinks_H);

// The index of the first of the largest, unless that is infinite or any is a NaN. Of any tensor.
std::optional<int64_t> find_largest(const Tensor& x_V);

}  // namespace switchyard::kernels::unrecorded
