#pragma once

#include <ATen/core/Tensor.h>

namespace switchyard::kernels {

inline bool is_cpu_float32(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat;
}

inline bool is_cpu_float32_or_bfloat16(const at::Tensor& x) {
  return is_cpu_float32(x) || (x.is_cpu() && x.scalar_type() == at::kBFloat16);
}

// Intel's matrix units multiply bfloat16 faster than any vector loop, and LibTorch uses them.
inline bool has_matrix_units() {
#ifdef __x86_64__
  return __builtin_cpu_supports("amx-bf16") != 0;
#else
  return false;
#endif
}

// Whether the SIMD loops take this dtype. Any other takes a reference path.
inline bool suits_simd(at::ScalarType dtype) {
  return dtype == at::kFloat || (dtype == at::kBFloat16 && !has_matrix_units());
}

inline bool suits_simd(const at::Tensor& x) { return x.is_cpu() && suits_simd(x.scalar_type()); }

}  // namespace switchyard::kernels
